"""Puts a call of evt's op in the place of each region of an ATen graph."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from evt.call import saved
from evt.inductor import aten
from evt.inductor.regions import IS_PRODUCT, descendants
from evt.inductor.scales import BlockScales
from evt.inductor.search import Fusion, Search
from evt.inductor.shapes import Flat

_ATEN = torch.ops.aten


class Outcome(NamedTuple):
    products: list[str]  # Each as in "mm 512×768×64", for m×n×k.
    found: Fusion | str  # Or why they stay with Inductor.


def fuse_products(graph: Any, is_eligible: Callable[[Any], bool]) -> Iterator[Outcome]:
    """Those that `is_eligible` accepts."""
    search, done = Search(graph), set[Any]()
    for product in [node for node in graph.nodes if aten.name_of(node) in aten.PRODUCTS]:
        if product in done or not is_eligible(product):
            continue
        with aten.value_of(product).fake_mode:
            found = search.find(product)
            products = [product] if isinstance(found, str) else found.translation.region.products
            outcome = Outcome(list(map(_describe, products)), found)
            if isinstance(found, Fusion):
                _replace(graph, found)
        done.update(products)
        yield outcome


def _describe(product: Any) -> str:
    depth = aten.value_of(aten.operands_of(product)[0]).shape[-1]
    sizes = map(aten.example, (*aten.value_of(product).shape, depth))
    return f"{aten.name_of(product)} {'×'.join(map(str, sizes))}"


def _replace(graph: Any, fusion: Fusion) -> None:
    translation = fusion.translation
    region, names, last = translation.region, translation.names, translation.region.following[-1]
    later = sorted(descendants(region.products, last))
    anchor = last.next

    def add(op: Any, *args: Any, **kwargs: Any) -> Any:
        with graph.inserting_before(anchor):
            node = graph.call_function(op, args, kwargs)
        node.meta["val"] = op(*torch.fx.map_arg(args, aten.value_of), **kwargs)
        return node

    def flattened(node: Any, flat: Flat) -> Any:
        node = add(_ATEN.permute.default, node, flat.order) if flat.is_permuted else node
        sizes = [-1, *names.as_arguments(flat.sizes[1:])] if flat.is_reshaped else None
        return add(_ATEN.reshape.default, node, sizes) if sizes else node

    def turned(node: Any) -> Any:
        *batch, k, n = range(aten.value_of(node).ndim)
        node = add(_ATEN.permute.default, node, [*batch, n, k])
        node = add(_ATEN.clone.default, node, memory_format=torch.contiguous_format)
        return add(_ATEN.permute.default, node, [*batch, n, k])

    def rows(node: Any) -> Any:
        """PyTorch counts a negative index from the end, where evt would read zeros."""
        return add(_ATEN.remainder.Scalar, node, add(_ATEN.sym_size.int, translation.a, 0))

    def scales(given: BlockScales, is_swapped: bool) -> Any:
        node = given.node
        if given.unpadded:
            node = add(_ATEN.slice.Tensor, node, 0, 0, add(_ATEN.sym_size.int, given.unpadded, 1))
        return add(_ATEN.permute.default, node, [1, 0]) if is_swapped else node

    device = aten.value_of(translation.a).device
    tensors = translation.operands(lambda node: node, turned, rows, scales)
    tensors += (flattened(*x) for x in translation.tensors.items())
    if sizes := list(names.words.values()):
        tensors.append(
            add(_ATEN.empty.memory_format, [*sizes, 0], dtype=torch.uint8, device=device)
        )
    text = saved.save(fusion.traced.trace.executable)
    call = add(torch.ops.evt.call.default, text, "t" * len(tensors), tensors, [], [])

    for place, (old, flat) in enumerate(translation.results.items()):
        new = add(operator.getitem, call, place)
        new.meta[IS_PRODUCT] = region.results == [old] and old in region.products
        if flat.is_reshaped:
            new = add(_ATEN.reshape.default, new, names.as_arguments(flat.ordered))
        old.replace_all_uses_with(
            add(_ATEN.permute.default, new, flat.inverse) if flat.is_permuted else new
        )
    # What lay between the products and the last step, and needs a result, now follows the call.
    for node in later:
        anchor.prepend(node)
    gathered = [aten.operands_of(region.products[0])[0]] if translation.rows else []
    for node in reversed((*gathered, *region.members)):
        if not node.users:
            graph.erase_node(node)
