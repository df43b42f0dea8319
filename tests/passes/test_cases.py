"""The passes keep the meaning of every shared case, on every target."""

from tests.cases import CASES, on_targets
from tests.cases.case import assert_close, leaves


@on_targets(CASES.values())
def test_the_lowered_graph_means_what_the_traced_one_does(case, target):
    kernel = case.kernel(target)
    for sizes in case.sizes:
        if sizes["m"] * sizes["n"] * sizes.get("l", 1) > 600_000 or sizes["k"] > 1000:
            continue
        inputs = case.inputs(sizes)
        lowered = leaves(case.call(kernel.reference, inputs))
        traced = leaves(case.reference(inputs))
        for actual, expected in zip(lowered, traced, strict=True):
            assert_close(actual, expected, 1e-6)
    assert f"int {case.name}_launch(" in kernel.source
