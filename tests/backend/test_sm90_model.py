"""The choices of the cost model that follow from a product's form, whatever its constants are."""

import numpy as np
import pytest

import evt
from benchmarks.build_time import LAYER
from evt.api.kernel import compiled_of


def chosen(m, n, k, function=evt.relu, **options):
    a, b = (np.empty(shape, np.float16) for shape in ((m, k), (n, k)))
    return evt.epilogue(function, target="sm90", **options).lower(a, b.T).config


def test_few_tiles_and_a_long_k_are_split():
    assert chosen(512, 1024, 16384).stream_k


@pytest.mark.parametrize("sizes", [(4224, 4096, 4096), (1024, 1024, 128)])
def test_full_waves_and_a_short_k_stay_whole(sizes):
    assert not chosen(*sizes).stream_k


def test_splitting_can_be_forbidden():
    assert not chosen(512, 1024, 16384, config={"stream_k": False}).stream_k


def test_a_deep_fp8_tile_keeps_its_depth_where_two_stages_fit():
    fused = evt.epilogue(evt.relu, target="sm90", config={"tile": (256, 128, 256)})
    config = fused.lower(evt.spec("e4m3[m,k]"), evt.spec("e4m3[n,k].T")).config
    assert (config.tile, config.stages) == ((256, 128, 256), 2)


def test_one_row_takes_the_lowest_tile():
    assert chosen(1, 4096, 4096).tile[0] == 64


def test_one_row_takes_a_low_tile_even_for_the_widest_groups():
    def normalised(acc):
        groups = acc.reshape(acc.shape[0], -1, 256)
        return (groups / groups.abs().amax(-1, keepdim=True)).reshape(acc.shape)

    assert chosen(1, 4096, 4096, normalised).tile[:2] == (64, 256)


def test_an_odd_row_of_tiles_leaves_no_block_idle():
    # 3 × 44 tiles fill one wave, which 4 × 44 would overflow.
    assert chosen(384, 44 * 128, 1024).tile[:2] == (128, 128)


@pytest.mark.parametrize("k", [128, 256])
def test_many_rows_and_a_short_k_take_a_large_tile(k):
    rows, columns, _ = chosen(65536, 4096, k).tile
    assert rows * columns >= 128 * 128


def test_few_rows_with_a_narrow_n_and_a_long_k_are_split():
    assert chosen(64, 512, 8192).stream_k


@pytest.mark.parametrize("name", LAYER)
def test_a_server_needs_at_most_24_kernels_for_a_product(name):
    recipe, n, k = LAYER[name]
    more = ["bf16[m,n]"] * (recipe is evt.recipes.residual_rms)
    kernel = recipe.lower(*map(evt.spec, ("bf16[m,k]", "bf16[n,k].T", *more)))
    rank = compiled_of(kernel).lowered.chooser.rank
    assert len({rank({"m": m, "n": n, "k": k})[0] for m in range(8, 8193, 8)}) <= 24


def test_two_results_take_half_lines_to_leave_pingpong_a_stage():
    given = {"tile": (128, 128, 64), "schedule": "pingpong"}
    config = chosen(4096, 4096, 4096, lambda acc: (evt.relu(acc), acc), config=given)
    assert (config.subtile_columns, config.stages) == (32, 6)
