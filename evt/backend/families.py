"""The families of kernels. Each has a plan type, node implementations and a template."""

from typing import Any

from evt.backend.family import Family
from evt.backend.sm80 import family as sm80
from evt.backend.sm90 import candidates, cost_model, nodes, plan
from evt.backend.sm100 import family as sm100

FAMILIES: dict[str, Family[Any]] = {
    "sm80": sm80.FAMILY,
    "sm90": Family(
        plan.Sm90Plan,
        nodes.IMPLEMENTATIONS,
        candidates.candidates,
        cost_model.estimator,
        "sm90/tiling.hpp",
    ),
    "sm100": sm100.FAMILY,
}
