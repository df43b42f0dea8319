"""cuBLASLt's menu: a linear layer, its activation, and their gradients.

Each starts from `z = alpha * acc + beta * c + bias`. An operand that is None costs nothing.
"""

import math
from typing import Any

import evt


def times(beta: Any, c: Any) -> Any:
    """`beta * c`, but a factor of 0 ignores `c`, as in BLAS, so that it may hold anything."""
    # A finite c stays in, since it is the gradient of a factor that is learnt and starts at 0.
    return beta * evt.where((beta != 0) | (evt.abs(c * 1.0) < math.inf), c, 0)


def affine(acc: Any, bias: Any, c: Any, alpha: Any, beta: Any) -> Any:
    z = acc if alpha is None else alpha * acc
    if c is not None:
        z = z + (c if beta is None else times(beta, c))
    return z if bias is None else z + bias


def column_sums(x: Any) -> Any:
    return x.sum(tuple(range(x.ndim - 1)))


@evt.epilogue
def linear(acc: Any, bias: Any = None, c: Any = None, alpha: Any = None, beta: Any = None) -> Any:
    """`alpha * acc + beta * c + bias`. The factors are numbers or tensors."""
    return affine(acc, bias, c, alpha, beta)


@evt.epilogue
def linear_relu(
    acc: Any, bias: Any = None, c: Any = None, alpha: Any = None, beta: Any = None
) -> Any:
    """A linear layer and ReLU."""
    return evt.relu(affine(acc, bias, c, alpha, beta))


@evt.epilogue
def linear_relu_aux(
    acc: Any, bias: Any = None, c: Any = None, alpha: Any = None, beta: Any = None
) -> Any:
    """A linear layer and ReLU, and the mask that `relu_backward` reads, a byte per element."""
    pre = affine(acc, bias, c, alpha, beta)
    return evt.relu(pre), pre > 0


@evt.epilogue
def linear_gelu(
    acc: Any, bias: Any = None, c: Any = None, alpha: Any = None, beta: Any = None
) -> Any:
    """A linear layer and GELU in its tanh form."""
    return evt.gelu(affine(acc, bias, c, alpha, beta), approximate="tanh")


@evt.epilogue
def linear_gelu_aux(
    acc: Any, bias: Any = None, c: Any = None, alpha: Any = None, beta: Any = None
) -> Any:
    """A linear layer and GELU in its tanh form, and the input that `gelu_backward` reads."""
    pre = affine(acc, bias, c, alpha, beta)
    return evt.gelu(pre, approximate="tanh"), pre


@evt.epilogue
def relu_backward(acc: Any, mask: Any, c: Any = None, alpha: Any = None, beta: Any = None) -> Any:
    """The gradients of ReLU's input and of the bias, where `acc` is that of its output."""
    d_pre = evt.where(mask, affine(acc, None, c, alpha, beta), 0.0)
    return d_pre, column_sums(d_pre)


@evt.epilogue
def gelu_backward(acc: Any, pre: Any, c: Any = None, alpha: Any = None, beta: Any = None) -> Any:
    """The gradients of GELU's input and of the bias, where `acc` is that of its output."""
    # The tanh form is `pre * sigmoid(pre * (first + third * pre**2))`.
    first = math.sqrt(8 / math.pi)
    third = 0.044715 * first
    square = pre * pre
    gate = evt.sigmoid(pre * (first + third * square))
    slope = gate + pre * gate * (1 - gate) * (first + 3 * third * square)
    d_pre = affine(acc, None, c, alpha, beta) * slope
    return d_pre, column_sums(d_pre)
