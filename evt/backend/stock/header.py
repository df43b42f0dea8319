"""`NAME.hpp`, which includes only CUTLASS."""

from collections.abc import Iterator

from evt.backend import cpp
from evt.backend.emit.bundle import Bundle
from evt.backend.emit.render import render_template
from evt.backend.plan.checks import Check
from evt.backend.plan.planner import Plan
from evt.backend.stock.excerpt import math_for
from evt.backend.stock.family import Family
from evt.backend.stock.sm80 import Sm80
from evt.backend.stock.sm90 import Sm90
from evt.backend.stock.tree import Tree
from evt.ir import Graph
from evt.ir.dtypes import f32
from evt.ir.errors import TargetError
from evt.ir.reducers import PROD, SUM
from evt.ir.sizes import PRODUCT_SIZES

_FAMILIES: dict[str, type[Family]] = {"sm80": Sm80, "sm90": Sm90}


def bundle_stock(plan: Plan, graph: Graph, fast_math: bool) -> Bundle:
    """`graph` is the plan's, as it was at the end of the element form."""
    family, tree = stock_tree(plan, graph, fast_math)
    sums = (x for x in family.reductions if x.reducer in (SUM, PROD) and x.dtype is f32)
    body = render_template(
        "stock/body.j2",
        plan=plan,
        family=family,
        tree=tree,
        checks=stock_checks(family, tree),
    )
    text = render_template(
        "stock/header.hpp.j2",
        plan=plan,
        family=family,
        reordered={x.tensor.port.parameter.name: x in family.atomics for x in sums},
        math=_standalone(math_for(body)),
        body=_standalone(body),
    )
    header = f"{plan.interface.name}.hpp"
    return Bundle({header: text}, header, {})


def stock_tree(plan: Plan, graph: Graph, fast_math: bool) -> tuple[Family, Tree]:
    if plan.target.family not in _FAMILIES:
        raise TargetError(f"stock trees are for sm80, sm89 and sm90, not {plan.target.name}")
    for noun in graph.product.peculiarities:
        raise TargetError(f"{noun} needs evt's own kernel, so it has no stock tree")
    family = _FAMILIES[plan.target.family](graph, plan.interface, fast_math)
    sinks = family.sinks()
    in_workspace = len(family.reductions) - len(family.atomics)
    return family, Tree(sinks, graph.roots[-1], family.product, in_workspace > 1)


def stock_checks(family: Family, tree: Tree) -> list[Check]:
    of_visitors = (check for visitor in tree.visitors for check in visitor.checks)
    return list(dict.fromkeys((*_size_checks(family), *of_visitors, *family.checks)))


def _size_checks(family: Family) -> Iterator[Check]:
    for name in (x for x in family.interface.sizes if x in PRODUCT_SIZES):
        condition = f"args.{name} > 0 && args.{name} <= INT32_MAX"
        yield Check(condition, f"{name} must be at least 1 and below 2^31")
    for guard in family.graph.guards:
        if guard.relation == "%":
            left, right = (cpp.size(x, "args") for x in (guard.left, guard.right))
            yield Check(f"({right}) != 0 && ({left}) % ({right}) == 0", str(guard))
        else:
            yield Check(cpp.guard(guard, "args"), str(guard))


def _standalone(code: str) -> str:
    return code.replace("EVT_FUNCTION", "CUTLASS_HOST_DEVICE").replace("evt::", "ops::")
