"""Short ways to lower a function and to look at what the passes made of it."""

import evt
from evt.api.kernel import plan_of
from evt.ir import nodes
from evt.ir.printer import format_graph
from tests.cases.case import as_spec


def lower(function, *arguments, a="bf16[m,k]", b="bf16[n,k].T", **options):
    return evt.epilogue(function, **options).lower(*map(as_spec, (a, b, *arguments)))


def graphs(function, *arguments, **options):
    """The graph after each pass, by the pass's name."""
    found = {}
    lower(function, *arguments, dump=found.__setitem__, **options)
    return found


def after(name, function, *arguments, **options):
    return format_graph(graphs(function, *arguments, **options)[name])


def graph_of(kernel):
    return plan_of(kernel).graph


def accesses(function, *arguments, **options):
    """How the loads reach memory, by argument, and how the stores do, in order."""
    graph = graph_of(lower(function, *arguments, **options))
    loads = {graph.arguments[x.argument].name: str(x.access) for _, x in graph.find(nodes.Load)}
    stores = sorted((x for _, x in graph.find(nodes.Store)), key=lambda store: store.result)
    return loads, [str(store.access) for store in stores]
