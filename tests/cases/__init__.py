"""The epilogues that the reference, compile and GPU tests share."""

import pytest

from tests.cases import edges, nodes, operands, types, views, weights

CASES = {
    case.name: case
    for module in (nodes, types, views, edges, weights, operands)
    for case in module.CASES
}


def on_targets(cases, *targets):
    """Parametrise a test by `case` and `target`."""
    pairs = [
        pytest.param(case, target, id=f"{case.name}-{target}")
        for case in cases
        for target in case.targets
        if not targets or target in targets
    ]
    return pytest.mark.parametrize(("case", "target"), pairs)
