"""What the back end would do with a model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from evt.api.kernel import Kernel
from evt.inductor.heads import example_call, find_heads
from evt.inductor.rewrite import fuse_products
from evt.ir.errors import Error
from evt.torch import internals


@dataclass(frozen=True, repr=False)
class Explanation:
    kernels: list[Kernel] = field(default_factory=list)  # One for each call of a fused kernel.
    skipped: list[str] = field(default_factory=list)  # A sentence for each other product.
    _rows: Counter[tuple[str, str]] = field(default_factory=Counter)

    def _add(self, products: str, found: Kernel | str) -> None:
        if isinstance(found, Kernel):
            self.kernels.append(found)
            self._rows[products, found.name] += 1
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

    def look_at(graph: Any, decomposed: Any) -> None:
        heads = {head.product.name: head for head in find_heads(graph, lambda _: True)}
        own = torch.fx.Graph()
        own.output(own.graph_copy(decomposed, {}))
        for products, found in fuse_products(own, lambda x: internals.origin_of(x) not in heads):
            explanation._add(", ".join(products), found if isinstance(found, str) else found.kernel)
        for head in heads.values():
            with internals.without_modes():
                fused, (a, b, *rest) = example_call(head)
                sizes = f"mm {len(a)}×{b.shape[1]}×{len(b)}"
                try:
                    explanation._add(sizes, fused.options(target="sm90").lower(a, b, *rest))
                except Error as error:
                    explanation._add(sizes, error.message)

    with torch.no_grad():
        internals.run_decomposed(lambda: model(*args, **kwargs), look_at)
    return explanation
