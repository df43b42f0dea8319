"""The families of kernels. Each has a plan type, node implementations and a template.

A target whose cards run an existing family's kernel is just a `Target` in `targets.py`, listed in
`TARGETS` after those that it supersedes. Passes see only that row. A new family also needs:

- a folder here with what `family.py` asks for, and its `Family` below;
- the operands that its kernel takes, in `fit.py`. Any family but sm80 is taken to use TMA,
  there and in `emit` and `plan`;
- `templates/FAMILY.j2`, with the macros that print its kernel;
- `cutlass_library/evt/FAMILY`, with a `Tiling`, and a `gemm.hpp` that launches the kernel.
"""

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
