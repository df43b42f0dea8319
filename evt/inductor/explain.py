"""What the back end would do with a model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from evt.api.kernel import Kernel
from evt.inductor.rewrite import Outcome, fuse_products
from evt.inductor.search import Fusion
from evt.torch import internals


@dataclass(frozen=True, repr=False)
class Explanation:
    kernels: list[Kernel] = field(default_factory=list)  # One for each call of a fused kernel.
    skipped: list[str] = field(default_factory=list)  # A sentence for each other product.
    _rows: Counter[tuple[str, str]] = field(default_factory=Counter)

    def _add(self, outcome: Outcome) -> None:
        products, found = ", ".join(outcome.products), outcome.found
        if isinstance(found, Fusion):
            self.kernels.append(found.kernel)
            self._rows[products, self.kernels[-1].name] += 1
        else:
            self.skipped.append(f"{products} stays with Inductor: {found}")
            self._rows[products, f"Inductor: {found}"] += 1

    def __repr__(self) -> str:
        rows = [("Count", "Products, m×n×k", "Kernel")]
        rows += [(str(count), *row) for row, count in self._rows.items()]
        width = max(len(products) for _, products, _ in rows)
        return "\n".join(f"{count:>5}  {x:{width}}  {outcome}" for count, x, outcome in rows)


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """What `backend="evt"` would fuse for inference on an SM90 card, and why not the rest.

    It calls the model once and builds nothing, so tensors on the host or the meta device will do.
    """
    explanation = Explanation()

    def look_at(graph: Any) -> None:
        own = torch.fx.Graph()
        own.output(own.graph_copy(graph, {}))
        for outcome in fuse_products(own, lambda _: True):
            explanation._add(outcome)

    with torch.no_grad():
        internals.run_decomposed(model, args, kwargs, look_at)
    return explanation
