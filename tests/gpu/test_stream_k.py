"""SM90's stream-K never clears its workspace, so no launch may take an earlier one's sums."""

import pytest

from tests.cases import CASES, on_targets
from tests.cases.case import SPLIT
from tests.gpu.device import to_device

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@on_targets([CASES["stream_k_wide"]])
@pytest.mark.parametrize("sizes", SPLIT)
def test_each_replay_of_a_graph_sums_its_own_operands(case, target, sizes):
    kernel, given = case.kernel(target), case.inputs(sizes)
    a, b, bias, skip = (to_device(given[name], spec) for name, spec in case.specs.items())
    product = (a.double() @ b.double()).float()
    kernel(a, b, bias.zero_(), skip.zero_())

    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for operand in (a, -a, a, -a):
            results.append(kernel(operand, b, bias, skip))
    for _ in range(25):
        a.neg_()
        product.neg_()
        graph.replay()
        for sign, result in zip((1, -1, 1, -1), results, strict=True):
            assert torch.equal(result, (sign * product).bfloat16())
