"""Puts the commands together."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import evt
from evt.cli.cache import clear_cache, list_cache
from evt.cli.doctor import doctor
from evt.cli.emit import emit
from evt.cli.inspection import draw, explain
from evt.cli.request import Request

# As for a usage error. 1 is what `emit --check` gives for files that are out of date.
_BAD_INPUT = 2


def cmake_dir() -> None:
    """Print the folder of evt's CMake package, for evt_DIR."""
    typer.echo(Path(evt.__file__).absolute().with_name("cmake"))


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"evt {evt.__version__}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print evt's version.")
    ] = False,
) -> None:
    pass


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Reports evt's errors, and puts a `Request`'s fields in the place of a parameter `request`."""
    own = dict(inspect.signature(function).parameters)
    shared = inspect.signature(Request).parameters if own.pop("request", None) else {}

    def run(**values: Any) -> None:
        if shared:
            values["request"] = Request(**{name: values.pop(name) for name in shared})
        try:
            function(**values)
        except evt.Error as error:
            typer.echo(f"evt: error: {error}", err=True)
            raise typer.Exit(_BAD_INPUT) from None

    functools.update_wrapper(run, function, assigned=("__name__", "__doc__"))
    vars(run)["__signature__"] = inspect.Signature([*shared.values(), *own.values()])
    return run


def _make_app() -> typer.Typer:
    app = typer.Typer(
        callback=_common_options,
        help=evt.__doc__,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for function in (emit, explain, draw):
        app.command(context_settings={"ignore_unknown_options": True})(_command(function))
    for plain in (doctor, cmake_dir):
        app.command()(_command(plain))
    cache = typer.Typer(help="List or clear the built kernels.", no_args_is_help=True)
    cache.command("list")(_command(list_cache))
    cache.command("clear")(_command(clear_cache))
    app.add_typer(cache, name="cache")
    return app


app = _make_app()


def main() -> None:
    app(prog_name="evt")
