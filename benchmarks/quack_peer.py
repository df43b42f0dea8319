"""QuACK's kernels for the benchmark's workloads, untuned. Written against quack-kernels 0.6.5."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from operator import itemgetter
from typing import Any

import torch

Call = Callable[[], object]


def contender(workload: str, x: torch.Tensor, w: torch.Tensor, *extra: torch.Tensor) -> Call | None:
    """A call on `x @ w.T` that can be captured in a CUDA graph once it has run.

    None if QuACK is not installed, or has no kernel for the workload.
    """
    if workload not in _WORKLOADS or find_spec("quack") is None:
        return None
    return _WORKLOADS[workload](x, w.T, *extra)


def _linear_gelu(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> Call:
    from quack.gemm_interface import gemm_act

    return lambda: gemm_act(
        a, b, bias=bias, activation="gelu_tanh_approx", store_preact=False, tuned=False
    )[1]


def _linear_gelu_aux(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> Call:
    """Gives the activation, and then the pre-activation."""
    from quack.gemm_interface import gemm_act

    return lambda: gemm_act(a, b, bias=bias, activation="gelu_erf", tuned=False)[::-1]


def _swiglu(a: torch.Tensor, b: torch.Tensor) -> Call:
    from quack.gemm_interface import gemm_act

    return lambda: gemm_act(a, b, activation="swiglu", store_preact=False, tuned=False)[1]


def _residual_rms(a: torch.Tensor, b: torch.Tensor, residual: torch.Tensor) -> Call:
    """Gives the sum, and then each row's sum of squares."""
    return lambda: itemgetter("D", "squares")(_residual_epilogue()(a, b, residual, tuned=False))


def _logsumexp(a: torch.Tensor, b: torch.Tensor) -> Call:
    from quack.epilogue.library import lse_epi

    return lambda: lse_epi(a, b, store_d=False, tuned=False)["lse"]


def _scaled_mm(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> Call:
    scales = {"scale_a": scale_a.view(-1), "scale_b": scale_b}
    options = {"out_dtype": torch.bfloat16, "config": _fp8_config(), "tuned": False}
    return lambda: _scaled_epilogue()(a, b, **options, **scales)["D"]


@cache
def _residual_epilogue() -> Any:
    """The kernel of QuACK's `gemm_rms`, which gives only the reciprocal root of the sums."""
    from quack.epilogue.frontend import gemm_epilogue
    from quack.epilogue.ops import ColVecReduce

    @gemm_epilogue(reduces={"squares": ColVecReduce("squares", scaled=True)})
    def residual_rms(acc: Any, c: Any) -> dict[str, Any]:
        h = acc + c
        return {"D": h, "squares": (h, h)}

    return residual_rms


@cache
def _scaled_epilogue() -> Any:
    from quack.epilogue.frontend import gemm_epilogue
    from quack.epilogue.ops import ColVecLoad, RowVecLoad

    @gemm_epilogue(ops={"scale_a": ColVecLoad("scale_a"), "scale_b": RowVecLoad("scale_b")})
    def scaled(acc: Any, scale_a: Any, scale_b: Any) -> dict[str, Any]:
        return {"D": acc * scale_a * scale_b}

    return scaled


@cache
def _fp8_config() -> Any:
    """FP8 has two accumulators, for which Hopper's default tile would need 384 registers."""
    from quack.cute_dsl_utils import get_device_capacity
    from quack.gemm_config import GemmConfig

    if get_device_capacity()[0] != 9:
        return None
    return GemmConfig(
        tile_m=128,
        tile_n=128,
        cluster_m=2,
        cluster_n=1,
        pingpong=False,
        is_dynamic_persistent=False,
    )


_WORKLOADS: dict[str, Callable[..., Call]] = {
    "linear_gelu": _linear_gelu,
    "linear_gelu_aux": _linear_gelu_aux,
    "swiglu": _swiglu,
    "residual_rms": _residual_rms,
    "logsumexp": _logsumexp,
    "scaled_mm": _scaled_mm,
}
