"""Each recipe's lowered graph, evaluated on the CPU, against plain PyTorch."""

from dataclasses import replace

import pytest

from evt import recipes
from tests.cases import on_targets
from tests.cases.case import assert_close, leaves

pytest.importorskip("torch")

from tests.cases.recipes import CASES, VARIANTS


def test_every_recipe_has_a_case():
    assert sorted(case.name for case in CASES) == recipes.__all__


@on_targets(replace(case, sizes=case.sizes[:2]) for case in CASES + VARIANTS)
def test_a_recipe_is_right_and_as_accurate_as_unfused(case, target):
    kernel = case.kernel(target)

    def run(sizes, inputs):
        results = case.call(kernel.reference, inputs)
        for actual, expected in zip(leaves(results), leaves(case.expected(inputs)), strict=True):
            assert_close(actual, expected, 1e-5)
        return results

    case.assert_as_accurate_as_unfused(run)
