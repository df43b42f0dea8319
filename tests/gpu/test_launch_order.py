"""A kernel starts while the one before still runs, and must not read its results too soon."""

import pytest

import evt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def by_scalar(acc, scale):
    y = acc * scale
    return y, 1 / y.abs().amax()


def by_row(acc, scale):
    y = acc * scale
    return y, 1 / y.abs().amax(-1, keepdim=True)


@pytest.mark.parametrize(("function", "shape"), [(by_scalar, ()), (by_row, (48, 1))])
def test_a_chain_of_kernels_gives_what_one_at_a_time_does(function, shape):
    torch.manual_seed(0)
    fused = evt.epilogue(function, config={"tile": (64, 64, 128), "cluster": (2, 1)})
    # Few blocks, so that the next kernel finds idle multiprocessors to start on.
    w = (torch.randn(1024, 1024, device="cuda") / 32).bfloat16().T
    x, scale = torch.empty(48, 1024, device="cuda").bfloat16(), torch.ones(shape, device="cuda")

    def chain(after_each):
        steps = [(x, scale)]
        for _ in range(12):
            steps.append(fused(steps[-1][0], w, steps[-1][1]))
            after_each()
        return steps

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(20):
        x.normal_()
        graph.replay()
        for got, expected in zip(replayed, chain(torch.cuda.synchronize), strict=True):
            assert all(map(torch.equal, got, expected))
