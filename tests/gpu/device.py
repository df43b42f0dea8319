"""Runs a case on the GPU so that a stray or a missing write shows."""

import numpy as np

from evt.ir.spec import Spec
from tests.cases.case import assert_close, leaves

_GUARD_BYTES = 1 << 16
_POISON = 0x7B  # A large number in every type.


def to_device(array, spec=None):
    """With the array's strides, and exactly as much memory, so that a sanitizer sees overruns."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    order = memory_order(array.ndim, spec)
    flat = np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8)
    return shaped(torch.from_numpy(flat.copy()).cuda(), array, order)


def memory_order(rank, spec):
    unit_axis = spec.unit_axis if isinstance(spec, Spec) and len(spec.shape) == rank else None
    return sorted(range(rank), key=lambda axis: axis == unit_axis)


def shaped(memory, like, order):
    import torch

    dtype = getattr(torch, like.dtype.name)
    typed = memory.view(dtype) if like.size else torch.empty(0, dtype=dtype, device="cuda")
    return typed.reshape([like.shape[axis] for axis in order]).permute(np.argsort(order).tolist())


def to_host(tensor, like):
    import torch

    if not like.size:
        return np.empty(tensor.shape, like.dtype)
    flat = tensor.contiguous().reshape(-1).view(torch.uint8)
    return flat.cpu().numpy().view(like.dtype).reshape(tensor.shape)


class Guarded:
    """A poisoned result between two poisoned bands."""

    def __init__(self, like, spec, is_zeroed):
        import torch

        size = like.nbytes + 2 * _GUARD_BYTES
        self.memory = torch.full((size,), _POISON, dtype=torch.uint8, device="cuda")
        inner = self.memory[_GUARD_BYTES:-_GUARD_BYTES]
        if is_zeroed:
            inner.zero_()
        self.tensor = shaped(inner, like, memory_order(like.ndim, spec))

    def assert_bands_untouched(self):
        for band in (self.memory[:_GUARD_BYTES], self.memory[-_GUARD_BYTES:]):
            assert bool((band == _POISON).all())


def check_on_device(case, kernel, sizes, reference=None):
    """Twice: the second launch must give the bits of the first."""
    inputs = case.inputs(sizes)
    expected = (reference or case.reference)(inputs)
    tensors = {name: to_device(inputs[name], spec) for name, spec in case.specs.items()}
    specs = leaves(case.out) if case.out else [None] * len(leaves(expected))
    runs = []
    for _ in range(2):
        outs = [
            Guarded(like, spec, is_zeroed=index in case.scatters)
            for index, (like, spec) in enumerate(zip(leaves(expected), specs, strict=True))
        ]
        case.call(kernel, tensors, out=_like(expected, [out.tensor for out in outs]))
        runs.append(
            [to_host(x.tensor, like) for x, like in zip(outs, leaves(expected), strict=True)]
        )
        for out in outs:
            out.assert_bands_untouched()
    for index, (first, second, wanted) in enumerate(zip(*runs, leaves(expected), strict=True)):
        try:
            assert_close(first, wanted, case.tolerance)
            assert first.tobytes() == second.tobytes()
        except AssertionError as error:
            raise AssertionError(f"result {index} at {sizes}: {error}") from None


def _like(structure, values):
    if isinstance(structure, dict):
        return dict(zip(structure, values, strict=True))
    return type(structure)(values) if isinstance(structure, tuple | list) else values[0]
