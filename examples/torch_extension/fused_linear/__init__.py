"""`linear_gelu(x, weight, bias)` is `gelu(x @ weight.T + bias, approximate="tanh")`, in bf16.

It is for inference: it has no gradient.
"""

from importlib.util import find_spec

import torch

torch.ops.load_library(find_spec("fused_linear._ops").origin)
linear_gelu = torch.ops.fused_linear.linear_gelu


# What torch.compile runs in the kernel's place, to learn the result's shape.
@torch.library.register_fake("fused_linear::linear_gelu")
def _(x, weight, bias):
    return x.new_empty(x.shape[0], weight.shape[0])
