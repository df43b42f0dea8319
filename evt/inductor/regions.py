"""Chooses the nodes of an ATen graph that go into one kernel with some products."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from evt.inductor import aten
from evt.inductor.scales import block_scales
from evt.ir.product import LONGEST_RUN, MAX_PARTS

IS_PRODUCT = "evt_is_product"  # In a node's `meta`: it is the result of a kernel with no epilogue.


class Region(NamedTuple):
    products: Sequence[Any]  # Of one `a`.
    # These lists are in the graph's order.
    following: list[Any]  # The products, and what is computed from them.
    feeding: list[Any]  # What only that needs, such as an activation's derivative.
    results: list[Any]

    @property
    def members(self) -> list[Any]:
        return sorted((*self.feeding, *self.following))


def siblings_of(product: Any) -> list[Any]:
    """It, and the later products of the same `a` whose weights can stand beside its own."""

    def source(node: Any) -> Any:
        return source(node.args[0]) if aten.name_of(node) in aten.RESHAPES else node

    def readers(node: Any) -> Iterator[Any]:
        for user in node.users:
            yield from readers(user) if aten.name_of(user) in aten.RESHAPES else [user]

    def kind(node: Any) -> object:
        blocks = aten.name_of(node) in aten.SCALED and block_scales(node)
        if aten.name_of(node) not in ("mm", "addmm") and not blocks:
            return None
        a, b = aten.operands_of(node)
        weights = aten.value_of(b)
        is_whole_runs = isinstance(weights.shape[1], int) and weights.shape[1] % LONGEST_RUN == 0
        layout = weights.dtype, str(weights.shape[0]), str(weights.stride(0)) == "1"
        scaling = blocks and (blocks[0]._replace(unpadded=None), blocks[1].lines)
        return is_whole_runs and (source(a), layout, scaling)

    found, own = [product], kind(product)
    others = sorted(set(readers(source(aten.operands_of(product)[0])))) if own else ()
    for other in others:
        if other > product and kind(other) == own and other not in descendants(found, other):
            found.append(other)
    return found[:MAX_PARTS]


def descendants(sources: Iterable[Any], last: Any) -> set[Any]:
    """They too, as far as `last` in the graph's order."""
    found, pending = set(sources), list(sources)
    while pending:
        new = {x for x in pending.pop().users if x <= last} - found
        found |= new
        pending += new
    return found


def find_region(products: Sequence[Any], banned: Collection[Any]) -> Region:
    following = _trimmed(_grown(products, banned), products)
    return Region(products, following, _feeding(following, products, banned), _results(following))


def _grown(products: Sequence[Any], banned: Collection[Any]) -> list[Any]:
    """All that can be fused, short of what also needs a kernel that needs the region."""
    members: dict[Any, None] = {}
    blocked: set[Any] = set()
    node, waiting = products[0], set(products)
    while waiting:
        waiting.discard(node)
        inputs = node.all_input_nodes
        follows = any(x in members for x in inputs)
        if node in products or (
            follows and aten.is_fusable(node) and node not in banned and blocked.isdisjoint(inputs)
        ):
            members[node] = None
            waiting.update(filter(aten.is_fusable, node.users))
        elif follows or not blocked.isdisjoint(inputs):
            blocked.add(node)
        node = node.next
    return list(members)


def _results(members: Sequence[Any]) -> list[Any]:
    """Those that have to be stored. What is free is done again outside, where it is needed."""
    needed, inside = set(), set(members)
    for node in reversed(members):
        if any(x not in inside or (x in needed and aten.is_free(x)) for x in node.users):
            needed.add(node)
    return [node for node in members if node in needed and not aten.is_free(node)]


def _is_tile(node: Any, products: Sequence[Any]) -> bool:
    return aten.is_tensor(node) and aten.elements_of(node) >= aten.elements_of(products[0])


def _trimmed(members: list[Any], products: Sequence[Any]) -> list[Any]:
    """Leaves to the next kernel, if Inductor writes that, the steps that are better there."""

    def stored(nodes: Sequence[Any]) -> int:
        return sum(map(aten.bytes_of, _results(nodes)))

    for first in reversed(members):
        if first in products or first not in members:
            continue
        dropped = {first}
        for node in members:
            if not dropped.isdisjoint(node.all_input_nodes):
                dropped.add(node)
        kept = [node for node in members if node not in dropped]
        users = [x for node in dropped for x in node.users if x not in dropped]
        # A kernel that reads the rows in any case reduces them for nothing.
        is_reduction = aten.name_of(first) in aten.REDUCTIONS
        feeds_back = is_reduction and any(_is_tile(x, products) for x in users)
        is_better = (
            feeds_back or _starts_sum(first, members, products) or stored(kept) < stored(members)
        )
        if all(map(aten.is_free, dropped)) or (is_better and all(map(aten.inductor_fuses, users))):
            members = kept
    return members


def _starts_sum(node: Any, members: Sequence[Any], products: Sequence[Any]) -> bool:
    """Whether it adds a product to a residual stream, and no such add led to it.

    Inductor keeps that sum in f32, into a norm or over several adds, and rounding it each time
    would be less accurate. So this add is left to Inductor. The next one's kernel repeats it.
    """
    is_stored = any(x not in members for x in node.users)
    earlier = [x for x in node.all_input_nodes if x not in members]
    is_residual = is_stored and any(_is_tile(x, products) for x in earlier)
    return is_residual and _is_unstored_sum(node) and not any(map(_is_unstored_sum, earlier))


def _is_unstored_sum(node: Any) -> bool:
    """An add of a 16-bit product, which only kernels that Inductor writes have to see."""

    def is_product(x: Any) -> bool:
        if x.meta.get(IS_PRODUCT):
            return True
        is_passed_on = aten.is_free(x) and aten.name_of(x) not in aten.CONSTANTS
        return is_product(x.args[0]) if is_passed_on else aten.name_of(x) in aten.PRODUCTS

    return (
        aten.name_of(node) == "add"
        and any(map(is_product, node.all_input_nodes))
        and aten.value_of(node).itemsize == 2
        and all(map(aten.inductor_fuses, node.users))
    )


def _feeding(
    following: Sequence[Any], products: Sequence[Any], banned: Collection[Any]
) -> list[Any]:
    members, found = set(following), []
    erased = set(following)  # A sum that is repeated here stays outside too.

    def is_worth_taking(node: Any) -> bool:
        name = aten.name_of(node)
        if node in banned or not aten.is_fusable(node) or name in aten.REDUCTIONS:
            return False
        if name in aten.RESHAPES:
            return erased.issuperset(node.users) and aten.name_of(node.args[0]) in aten.POINTWISE
        if name in aten.VIEWS - {"expand"}:
            return False
        is_repeated = _is_unstored_sum(node) and any(x in following for x in node.users)
        is_spared = is_repeated or erased.issuperset(node.users)
        return aten.is_free(node) or (_is_tile(node, products) and is_spared)

    pending = {x for node in following if node not in products for x in node.all_input_nodes}
    while pending:
        pending.remove(node := max(pending))  # The latest first, so that its users are known.
        if node not in members and is_worth_taking(node):
            members.add(node)
            if aten.is_free(node) or erased.issuperset(node.users):
                erased.add(node)
            found.append(node)
            pending.update(node.all_input_nodes)
    return found[::-1]
