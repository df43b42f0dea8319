"""Sorts an expert layer's slots by expert, in one launch of `sort_slots.cu`."""

import ctypes
from ctypes import c_char_p, c_int64, c_void_p
from functools import cache
from typing import Any

import torch

from evt.backend.resources import headers
from evt.build.library import Library
from evt.ir.errors import ArgumentError, LaunchError
from evt.runtime import driver
from evt.torch import internals, op


def sort_slots(ids: Any, experts: int) -> list[Any]:
    """From (tokens, top) ids: the slots in order, their tokens, and where each expert's slots end.

    The order is stable. Slots whose id is no expert's come last.
    """
    return list(torch.ops.evt.sort_slots(ids, experts))


def build_sorter(capability: int) -> Any:
    files = headers("sort_slots.cu")
    arguments = ["-cudart=static", f"-arch=sm_{capability}", "evt/sort_slots.cu"]
    return Library("sort_slots", files, arguments, {}, "building the sort by expert").build()


def _allocate(ids: Any, experts: int) -> list[Any]:
    sizes = ids.numel(), ids.numel(), experts
    return [torch.empty(size, dtype=torch.int32, device=ids.device) for size in sizes]


def _sort(ids: Any, experts: int) -> list[Any]:
    results = _allocate(ids, experts)
    _launch(ids.contiguous(), experts, results)
    return results


def _launch(ids: Any, experts: int, results: list[Any]) -> None:
    if not ids.is_cuda:
        raise ArgumentError(f"`topk_ids` is on {ids.device}; move the layer to a CUDA device")
    device, sizes = ids.get_device(), (ids.itemsize, ids.numel(), ids.shape[1], experts)
    sort, addresses = _sorter(driver.compute_capability(device)), (x.data_ptr() for x in results)
    with driver.on_device(device):
        problem = sort(ids.data_ptr(), *sizes, *addresses, internals.current_stream(device))
    if problem:
        raise LaunchError(f"the slots could not be sorted: {problem.decode()}")


@cache
def _sorter(capability: int) -> Any:
    sort = ctypes.CDLL(str(build_sorter(capability))).sort_slots
    sort.restype, sort.argtypes = c_char_p, (c_void_p, *[c_int64] * 4, *[c_void_p] * 4)
    return sort


op.library.define("sort_slots(Tensor ids, SymInt experts) -> Tensor[]")
op.library.impl("sort_slots", _sort, "CompositeExplicitAutograd")
torch.library.register_fake("evt::sort_slots", _allocate, lib=op.library)
