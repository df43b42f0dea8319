"""`evt.torch.moe` on the card."""

import pytest

import evt

torch = pytest.importorskip("torch")

from evt.torch.sorting import sort_slots  # noqa: E402
from tests.api import host_device  # noqa: E402
from tests.layers import experts  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_are_sorted_stably(dtype):
    torch.manual_seed(0)
    for tokens, top, count in ((0, 2, 4), (1, 8, 128), (257, 8, 160), (33, 3, 1), (40001, 6, 300)):
        ids = torch.randint(-2, count + 2, (tokens, top), dtype=dtype, device="cuda")
        ids[::7, 0] = torch.iinfo(dtype).min
        actual = sort_slots(ids, count)
        expected = [torch.empty_like(x) for x in actual]
        host_device.sort_slots(ids, count, expected)
        assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("routing", experts.ROUTINGS)
def test_results_and_gradients(routing):
    for tokens in (0, 1, 8, 333, 9000):
        experts.check_with_gradients(evt.torch.moe, experts.layer(tokens, routing, "cuda"))


@pytest.mark.parametrize("kind", ["fp8 products", "fp8 weights", "int4"])
def test_quantised_weights(kind):
    for tokens in (3, 2000):
        experts.check_quantised(kind, experts.layer(tokens, "skipped", "cuda"))


def test_a_captured_layer_follows_the_routing():
    tensors = experts.layer(64, device="cuda")
    evt.torch.moe(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = evt.torch.moe(*tensors)
    for make in experts.ROUTINGS.values():
        tensors[3].copy_(make(64))
        graph.replay()
        assert torch.equal(y, evt.torch.moe(*tensors))
        experts.assert_near(y, experts.plain_loop(*tensors))
