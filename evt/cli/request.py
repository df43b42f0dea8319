"""The arguments that `emit`, `explain` and `draw` share, and the kernels that they ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

import evt
from evt.backend.targets import get_targets
from evt.cli import operands, spelling, values
from evt.cli.loading import load, running_users_code
from evt.ir import Graph, Target
from evt.ir.dims import Dim
from evt.ir.dtypes import as_dtype, i32, i64
from evt.ir.errors import ArgumentError
from evt.ir.spec import Spec


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False, rich_help_panel="Kernel")


@dataclass(frozen=True)
class Request:
    function: Annotated[str, Argument(metavar="FILE.py:NAME", help="Or module:NAME.")]
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="A B [NAME=]VALUE...",
            help="The specs of a and b, then the function's arguments: specs, numbers or literals."
            " Weights that stand side by side are one word, with `;` between their specs.",
        ),
    ] = None
    targets: Annotated[
        list[str] | None,
        _option(
            "--target",
            "-t",
            metavar="SM",
            help="sm80, sm89, sm90, sm100, or a card such as H100. May be repeated.",
        ),
    ] = None
    name: Annotated[
        str | None, _option("--name", metavar="NAME", help="Of the files and C symbols.")
    ] = None
    out_dtype: Annotated[
        str | None, _option(metavar="TYPE", help="Of float results that have no cast.")
    ] = None
    out: Annotated[
        list[str] | None, _option(metavar="SPEC", help="A result's layout. Once for each result.")
    ] = None
    grouped: Annotated[
        bool, _option("--grouped", help="b holds a matrix for each group of a's rows.")
    ] = False
    gathered: Annotated[
        bool, _option("--gathered", help="The product takes the rows of a that a vector lists.")
    ] = False
    indices: Annotated[
        str | None, _option(metavar="TYPE", help="Of those offsets and rows: i32, or i64.")
    ] = None
    scaled: Annotated[
        list[str] | None,
        _option(metavar="BLOCK", help="An operand's block scales: a=1x128, or b=128x128."),
    ] = None
    packed: Annotated[
        str | None, _option(metavar="FORMAT", help="b has 4 bits: awq,128 or gptq,64,g_idx.")
    ] = None
    config: Annotated[
        list[str] | None,
        _option(metavar="FIELDS", help="As in tile=128x256x64, or sm90:cluster=2x1,stages=4."),
    ] = None
    fast_math: Annotated[bool | None, _option(help="Approximate activations (the default).")] = None
    tf32: Annotated[bool | None, _option(help="Let f32 operands be multiplied as TF32.")] = None

    def lower(self, dump: Callable[[str, Graph], None] | None = None) -> list[evt.Kernel]:
        """One kernel for each target."""
        with running_users_code():
            found = load(self.function)
            if isinstance(found, evt.Kernel):
                if self != Request(self.function) or dump:
                    raise ArgumentError(
                        f"{self.function} is already lowered, so it takes no specs and no options "
                        "of a kernel; leave them out, or name the epilogue itself"
                    )
                return [found]
            if not callable(found):
                raise ArgumentError(f"{self.function} is no function, but {type(found).__name__}")
            epilogues = [evt.epilogue(found, **self._options(x, dump)) for x in self._targets()]
            try:
                a, b, args, kwargs = self._call()
                return [epilogue.lower(a, b, *args, **kwargs) for epilogue in epilogues]
            except evt.Error:
                spelling.check_arguments(self.arguments or (), found)
                raise

    def _call(self) -> tuple[object, object, list[Any], dict[str, Any]]:
        a, parts, args, kwargs = values.read_call(self.arguments or ())
        if self.out:
            kwargs["out"] = values.read_out(self.out)
        return *self._operands(a, parts), args, kwargs

    def _operands(self, x: Spec, parts: Sequence[Spec]) -> tuple[object, object]:
        scalings, index = operands.read_scalings(self.scaled or ()), as_dtype(self.indices or i32)
        if index not in (i32, i64) or (self.indices and not (self.grouped or self.gathered)):
            raise ArgumentError("--indices is i32 or i64, and goes with --grouped or --gathered")
        if self.packed is not None and "b" in scalings:
            raise ArgumentError("packed weights have scales of their own; leave out --scaled b")
        a = scalings["a"].apply(x) if "a" in scalings else x
        weights: Sequence[object] = parts
        if self.packed is not None:
            weights = [operands.read_packed(self.packed, part) for part in parts]
        elif "b" in scalings:
            weights = list(map(scalings["b"].apply, parts))
        b = evt.concatenated(weights)
        return (
            evt.gathered(a, Spec.dense(index, (Dim.of("m"),))) if self.gathered else a,
            evt.grouped(b, Spec.dense(index, parts[0].shape[:1])) if self.grouped else b,
        )

    def _targets(self) -> Sequence[Target | None]:
        """None stands for the function's own."""
        return get_targets(self.targets or ()) or [None]

    def _options(self, target: Target | None, dump: object) -> dict[str, Any]:
        """Only those that were given, so that the function keeps the rest of its own."""
        config: dict[str, Any] = {}
        for own, fields in values.read_config(self.config or ()):
            if own is not None and own not in self._targets():
                raise ArgumentError(f"--config names {own.name}, but no --target does")
            if own in (None, target):
                config |= fields
        options = {
            "target": target,
            "name": self.name,
            "out_dtype": self.out_dtype,
            "config": config or None,
            "fast_math": self.fast_math,
            "tf32": self.tf32,
            "dump": dump,
        }
        return {name: value for name, value in options.items() if value is not None}
