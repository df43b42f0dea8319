"""Everything that only PyTorch needs. Importing this defines the ops of saved programs."""

import importlib as _importlib
import typing as _typing

import evt.torch.chunks
import evt.torch.op
import evt.torch.sorting  # noqa: F401

_importlib.import_module("evt.recipes")  # One defines an op, as users' code does.


def __getattr__(name: str) -> _typing.Any:
    """These stand on all of evt, and so load on first use."""
    modules = {"explain": "evt.inductor.explain", "moe": "evt.layers.experts"}
    if name not in modules:
        raise AttributeError(f"module 'evt.torch' has no attribute {name!r}")
    return getattr(_importlib.import_module(modules[name]), name)
