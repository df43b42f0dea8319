"""Everything that only PyTorch needs. Importing this defines the ops of saved programs."""

import importlib as _importlib
import typing as _typing

import evt.torch.chunks
import evt.torch.op  # noqa: F401


def __getattr__(name: str) -> _typing.Any:
    """The back end stands on all of evt, and so loads on first use."""
    if name != "explain":
        raise AttributeError(f"module 'evt.torch' has no attribute {name!r}")
    return _importlib.import_module("evt.inductor.explain").explain
