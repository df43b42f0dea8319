"""A plan in words."""

from evt.backend.emit.render import render_template
from evt.backend.plan.planner import Plan
from evt.ir.printer import format_graph


def explain(plan: Plan) -> str:
    return render_template("explain.txt.j2", plan=plan, graph=format_graph(plan.graph))
