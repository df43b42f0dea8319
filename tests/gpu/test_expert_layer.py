"""`evt.torch.moe` on the card."""

import pytest

import evt

torch = pytest.importorskip("torch")

from tests.layers import experts  # noqa: E402

pytestmark = pytest.mark.gpu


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
