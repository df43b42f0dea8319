"""`evt explain` and `evt draw`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from evt.api.files import write_files
from evt.api.kernel import picture_of
from evt.cli.request import Request
from evt.ir import Graph
from evt.ir.errors import ArgumentError
from evt.ir.printer import format_graph

_FORMATS = {".svg": "svg", ".png": "png", ".pdf": "pdf", ".dot": "dot", ".gv": "dot"}


def explain(
    request: Request,
    passes: Annotated[
        bool, Option("--passes", help="First print the graph after each pass.")
    ] = False,
) -> None:
    """Print the graph, the visitor tree, the plan and why, and the shared memory."""
    steps: list[tuple[str, Graph]] = []
    try:
        kernels = request.lower((lambda *step: steps.append(step)) if passes else None)
    finally:  # Those before a pass that refuses show how it came to that.
        previous = None
        for name, graph in steps:
            text = format_graph(graph)
            typer.echo(f"After {name}" + (": no change\n" if text == previous else f"\n{text}\n"))
            previous = text
    typer.echo("\n".join(kernel.explain() for kernel in kernels), nl=False)


def draw(
    request: Request,
    file: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FILE", help=".svg, .png, .pdf or .dot. Default: NAME.svg"
        ),
    ] = None,
) -> None:
    """Draw the graph and the visitor tree."""
    kernel, *others = request.lower()
    if others:
        raise ArgumentError("a picture shows one target; draw each by itself")
    path = (file or Path()).expanduser()
    if path.is_dir():
        path /= f"{kernel.name}.svg"
    if path.suffix.lower() not in _FORMATS:
        raise ArgumentError(f"{path} must end in one of {', '.join(_FORMATS)}")
    write_files(path.parent, {path.name: picture_of(kernel, _FORMATS[path.suffix.lower()])})
    typer.echo(f"wrote {path}")
