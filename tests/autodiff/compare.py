"""Differentiates a function as an epilogue and in eager PyTorch, and compares the two."""

import pytest

torch = pytest.importorskip("torch")


def quarters(*shape, dtype=torch.float32, seed=0):
    """These multiply and add exactly, so both sides see the same product."""
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    return (torch.randint(-4, 5, shape, generator=generator) / 4).to(dtype).requires_grad_()


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def as_tuple(results):
    if isinstance(results, dict):
        return tuple(results.values())
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def gradients(results, cotangents, values):
    wanted = [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]
    pairs = [(y, g.to(y)) for y, g in zip(results, cotangents, strict=True) if g is not None]
    outputs, given = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, wanted, given, materialize_grads=True)


def compare(fused, function, *values, used=None, tolerance=1e-5):
    """`used` has the results that get a cotangent. Errors count against the largest element."""
    wide = [
        x.detach().double().requires_grad_(x.requires_grad)
        if isinstance(x, torch.Tensor) and x.is_floating_point()
        else x
        for x in values
    ]
    actual, expected = as_tuple(fused(*values)), as_tuple(function(wide[0] @ wide[1], *wide[2:]))
    assert [y.requires_grad for y in actual] == [y.requires_grad for y in expected]
    cotangents = [
        quarters(*y.shape, seed=j + 1).detach() if y.requires_grad and j in (used or [j]) else None
        for j, y in enumerate(expected)
    ]
    actual += gradients(actual, cotangents, values)
    expected += gradients(expected, cotangents, wide)
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        largest = (
            float(wanted.detach().abs().max()) if wanted.numel() and got.is_floating_point() else 0
        )
        torch.testing.assert_close(
            got.double(),
            wanted.double(),
            rtol=0,
            atol=tolerance * max(largest, 1e-2),
            msg=lambda text, position=position: f"result or gradient {position}: {text}",
        )
