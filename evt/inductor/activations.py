"""Finds the activations that Inductor, or a model's own code, has spelled out.

It goes by value, so any spelling will do: smooth functions that agree at many points are one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evt.inductor.program import Ref, Step
from evt.ir import OPS
from evt.ir.dtypes import Kind, f32

_POINTS = np.linspace(-6.1, 6.2, 48)
_SMOOTH: dict[str, Any] = {
    **{x: OPS[x].numpy for x in ("add", "sub", "mul", "div", "neg", "fma", "pow")},
    **{x: OPS[x].numpy for x in ("exp", "erf", "tanh", "sigmoid")},
    "reciprocal": np.reciprocal,
}
# The step's name and options, and the op that it is.
_ACTIVATIONS: tuple[tuple[str, dict[str, str], str], ...] = (
    ("gelu", {}, "gelu"),
    ("gelu", {"approximate": "tanh"}, "gelu_tanh"),
    ("normal_cdf", {}, "normal_cdf"),
    ("silu", {}, "silu"),
    ("sigmoid", {}, "sigmoid"),
)


def with_activations(steps: Sequence[Step], first_place: int) -> tuple[Step, ...]:
    """The steps that led to each are left in, and no result uses them."""
    # For each step that is a smooth function of one value: that value, and its own at the points.
    curves: dict[Ref, tuple[Ref, Any]] = {}
    found = list(steps)
    for place, step in enumerate(steps):
        if (curve := _curve(step, curves)) is None:
            continue
        root, values = curves[Ref(first_place + place)] = curve
        for name, options, op in _ACTIVATIONS:
            if np.allclose(values, OPS[op].numpy(_POINTS), rtol=0, atol=1e-7):
                found[place] = Step(name, (root,), options, step.dtype)
    return tuple(found)


def _curve(step: Step, curves: dict[Ref, tuple[Ref, Any]]) -> tuple[Ref, Any] | None:
    if step.op == "cast":
        return curves.get(step.args[0]) if step.dtype is f32 else None
    if step.op not in _SMOOTH or step.kwargs or step.dtype.kind is not Kind.FLOAT:
        return None
    known = {x: curves.get(x, (x, _POINTS)) for x in step.args if isinstance(x, Ref)}
    if len(roots := {root for root, _ in known.values()}) != 1:
        return None
    with np.errstate(all="ignore"):
        return roots.pop(), _SMOOTH[step.op](*(known[x][1] if x in known else x for x in step.args))
