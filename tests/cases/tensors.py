"""Between NumPy and PyTorch on the host, in the types that only ml_dtypes gives NumPy too."""

import numpy as np
import torch

from evt.ir.dtypes import convert


def to_torch(array):
    if not isinstance(array, np.ndarray):
        return array
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def to_numpy(tensor, dtype):
    """Rounded to one of evt's types."""
    return convert((tensor.float() if tensor.is_floating_point() else tensor).numpy(), dtype)
