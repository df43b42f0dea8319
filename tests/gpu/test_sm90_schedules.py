"""The shared cases again, in the corners of the SM90 kernel that their own configurations miss."""

from dataclasses import replace

import numpy as np
import pytest

from tests.cases import CASES, on_targets
from tests.cases.case import SPLIT, sizes
from tests.gpu.device import check_on_device

pytestmark = pytest.mark.gpu


def variant(name, tile, cluster=(1, 1), schedule="pingpong", changes=None, **config):
    config |= {"tile": tile, "cluster": cluster, "schedule": schedule}
    label = "_".join(map(str, (name, *tile[:2], schedule, *cluster)))
    return replace(
        CASES[name], name=label, targets=("sm90",), configs={"sm90": config}, **changes or {}
    )


def swapped(*args, **config):
    return variant(*args, swap_operands=True, **config)


def _one_row_each(rng, shape, sizes):
    return np.minimum(np.arange(1, shape[0] + 1), sizes["m"])


_SPLIT = {"sizes": SPLIT + sizes((3, 256, 16384), (70, 1032, 1096))}
# Groups that start at any row of an `a` whose rows are neighbours in memory.
_COLUMN_MAJOR_EXPERTS = {"a": "bf16[k,m].T", "sizes": sizes((8, 144, 72), (1000, 1008, 328), l=8)}

VARIANTS = [
    swapped("linear_gelu", (8, 64, 128), stream_k=True, changes=_SPLIT),
    swapped("linear_gelu", (104, 128, 64), (2, 1), "cooperative"),
    swapped("linear_gelu", (24, 256, 32), (2, 2), epilogue_stages=1, load_stages=1),
    swapped("every_node", (40, 128, 64), (1, 2)),
    swapped("stream_k", (48, 256, 64), (2, 1), "cooperative", stream_k=True),
    swapped("reductions", (72, 128, 64), (2, 1)),
    swapped("finished_reductions", (16, 128, 128), (1, 4), "cooperative"),
    swapped("tangled", (32, 64, 64), (4, 1)),
    swapped("order_nn", (160, 128, 64), (2, 1), "cooperative", epilogue_stages=3),
    swapped("batch_of_rows", (56, 64, 128), (2, 1)),
    swapped("zero_points", (48, 128, 128)),
    swapped("fp8_output", (88, 128, 128), (2, 1), "cooperative"),
    swapped("fp8_fast", (16, 64, 256), fast_accum=True),
    swapped("tf32", (80, 64, 32)),
    swapped("odd_columns", (24, 64, 64)),
    swapped("swiglu_and_pre", (120, 128, 64), (2, 1)),
    swapped("swiglu_backward", (16, 64, 64)),
    swapped("rope_by_head", (96, 128, 64), (2, 1), "cooperative"),
    swapped("qkv_to_cache", (32, 64, 128)),
    swapped("experts", (16, 128, 64), (1, 2), "cooperative"),
    variant("stream_k_wide", (64, 64, 128), (2, 1), stream_k=True, changes=_SPLIT),
    variant("stream_k_wide", (128, 128, 64), (2, 1), stream_k=True),
    variant("order_tn", (128, 96, 128), (2, 2), "cooperative"),
    # Clusters whose blocks cannot share a tile evenly, and the largest.
    swapped("linear_gelu", (176, 128, 64), (3, 1)),
    swapped("stream_k", (16, 64, 64), (1, 7), stream_k=True),
    swapped("experts", (24, 64, 64), (3, 2)),
    variant("order_tn", (128, 96, 64), (2, 3), "cooperative"),
    variant("reductions", (64, 160, 64), (5, 1)),
    variant("order_nn", (64, 64, 64), (8, 1)),
    variant("experts", (64, 64, 64), (2, 1), changes=_COLUMN_MAJOR_EXPERTS),
    variant(
        "experts",
        (128, 64, 64),
        schedule="cooperative",
        changes=_COLUMN_MAJOR_EXPERTS
        | {"sizes": sizes((8, 144, 72), l=8), "data": {"offsets": _one_row_each}},
    ),
]


@on_targets(VARIANTS)
def test_the_kernel_matches_the_reference(case, target):
    kernel = case.kernel(target)
    for each in case.sizes:
        check_on_device(case, kernel, each)
