"""Which views are fast. That the answers are safe is checked on random views, in tests/passes."""

import pytest

import evt
from evt.ir import nodes
from evt.ir.tiling import box_of, plain_axes, repeat_width, vector_length
from tests.passes.lowering import graph_of, lower


@pytest.mark.parametrize(
    ("view", "spec", "is_plain", "vector", "width", "is_box"),
    [
        (lambda x, n: x, "bf16[m,n]", True, 8, 1, True),
        (lambda x, n: x, "f32[m,n]", True, 4, 1, True),
        (lambda x, n: x.T, "bf16[n,m]", True, 1, 1, False),
        (lambda x, n: x[:, 8 : n + 8], "bf16[m,wide]", False, 8, 1, True),
        (lambda x, n: x[:, 2 : n + 2], "bf16[m,wide]", False, 2, 1, False),
        (lambda x, n: x[:, 0 : 2 * n : 2], "bf16[m,wide]", False, 1, 1, False),
        (lambda x, n: evt.pad(x, (0, 0, 3, 0))[:-3], "f32[m,n]", False, 4, 1, True),
        (lambda x, n: x.permute(1, 0, 2).flatten(1), "bf16[h,m,64]", False, 8, 1, True),
        (lambda x, n: x.permute(1, 0, 2).flatten(1), "bf16[h,m,16]", False, 8, 1, False),
        (lambda x, n: x[..., None].expand(-1, -1, 2).flatten(1), "bf16[m,h]", False, 1, 2, True),
    ],
)
def test_loads(view, spec, is_plain, vector, width, is_box):
    graph = graph_of(lower(lambda acc, x: acc + view(x, acc.shape[1]), spec))
    ((_, load),) = graph.find(nodes.Load)
    assert (plain_axes(load.view) is not None) == is_plain
    assert vector_length(load.view, graph.spec_of(load)) == vector
    assert repeat_width(load.view) == width
    assert (box_of(graph, load) is not None) == is_box


def test_gathered_rows_are_still_read_in_vectors():
    graph = graph_of(lower(lambda acc, table, rows: acc + table[rows], "bf16[p,n]", "i32[m]"))
    load = graph.find(nodes.Load)[-1][1]
    assert vector_length(load.view, graph.spec_of(load)) == 8


def test_scattered_rows_of_a_slice_are_still_written_in_vectors():
    graph = graph_of(lower(lambda acc, rows: evt.scatter(acc[:, 64:128], rows), "i32[m]"))
    ((_, store),) = graph.find(nodes.Store)
    assert vector_length(store.view, graph.spec_of(store)) == 8


@pytest.mark.parametrize(("start", "is_box"), [(32, True), (8, False)])
def test_stored_boxes_must_tile_their_tensor(start, is_box):
    graph = graph_of(lower(lambda acc: acc[:, start:]))
    assert (box_of(graph, graph.find(nodes.Store)[0][1]) is not None) == is_box
