"""Puts the commands together."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

import evt
from evt.cli.cache import clear_cache, list_cache
from evt.cli.cmake import cmake_dir
from evt.cli.doctor import doctor
from evt.cli.emit import emit
from evt.cli.inspection import draw, explain
from evt.cli.request import Request
from evt.cli.spelling import check_options

# As for a usage error. 1 is what `emit --check` gives for files that are out of date.
_BAD_INPUT = 2


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"evt {evt.__version__}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_print_version, help="Print evt's version.")
    ] = False,
) -> None:
    pass


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except evt.Error as error:
        typer.echo(f"evt: error: {error}", err=True)
        raise typer.Exit(_BAD_INPUT) from None


class _KernelCommand(TyperCommand):
    """Takes a negative number for an argument."""

    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (x for x in self.get_params(ctx) if isinstance(x, TyperOption))
        takes_value = {name: not x.is_flag for x in options for name in x.opts + x.secondary_opts}
        with _reporting_errors():
            check_options(args, takes_value)
        return super().parse_args(ctx, args)


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Reports evt's errors, and puts a `Request`'s fields in the place of a parameter `request`."""
    own = dict(inspect.signature(function).parameters)
    shared = inspect.signature(Request).parameters if own.pop("request", None) else {}

    def run(**values: Any) -> None:
        if shared:
            values["request"] = Request(**{name: values.pop(name) for name in shared})
        with _reporting_errors():
            function(**values)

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
        app.command(cls=_KernelCommand)(_command(function))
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
