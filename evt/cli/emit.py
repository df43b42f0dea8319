"""`evt emit`."""

import difflib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from evt.api.export import Export, bundle_of
from evt.api.files import encoded, names_a_source, outdated, write_files
from evt.api.kernel import export_of
from evt.backend.emit.bundle import Bundle, gencode_flags
from evt.build.toolchain import cutlass_include_dir
from evt.cli.loading import dependencies
from evt.cli.request import Request
from evt.cli.values import read_rows
from evt.ir.errors import ArgumentError


def emit(
    request: Request,
    folder: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Where the files go.")
    ] = Path(),
    rows: Annotated[
        list[str] | None,
        Option("--m", "-m", metavar="ROWS", help="As in 1:8192: pick the kernel by m, at launch."),
    ] = None,
    types_only: Annotated[
        bool, Option("--types-only", help="Just the types, for a kernel of your own.")
    ] = False,
    stock: Annotated[
        bool, Option("--stock", help="Just the types, of CUTLASS's own nodes, in one header.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Write nothing. Exit 1 with a diff if files are out of date.")
    ] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print what a build system needs to know.")
    ] = False,
) -> None:
    """Write the .cu, its header, and the evt headers that it includes."""
    if names_a_source(folder := folder.expanduser()):
        wanted = shlex.join(["-o", str(folder.parent), "--name", folder.stem])
        raise ArgumentError(f"-o names a folder, since there are several files; write {wanted}")
    m = read_rows(",".join(rows)) if rows else None
    exports = [export_of(kernel) for kernel in request.lower()]
    bundle = bundle_of(exports, m, types_only, stock)
    if m is not None:
        _note_open_sizes(exports[0])
    files = encoded(bundle.files)
    manifest = _manifest(bundle, folder.absolute()) if as_json else None
    if check:
        _check(folder, files)
    changed = [] if check else write_files(folder, files)
    if manifest:
        typer.echo(json.dumps(manifest, indent=2, ensure_ascii=False))
        return
    for name in (bundle.header, *bundle.sources):
        target = bundle.sources.get(name)
        flags = f"  ({' '.join(gencode_flags(target))})" if target else ""
        typer.echo(f"{'wrote' if name in changed else 'up to date:'} {folder / name}{flags}")
    if count := sum(name.startswith("evt/") for name in changed):
        typer.echo(f"wrote {count} of evt's headers in {folder / 'evt'}")


def _note_open_sizes(export: Export) -> None:
    if export.sizes is None and export.assumed:
        advice = "for other sizes, write them as numbers in the specs"
        typer.echo(f"evt: note: the kernels are chosen for {export.assumed}; {advice}", err=True)


def _check(folder: Path, files: Mapping[str, bytes]) -> None:
    differing = outdated(folder, files)
    for name, old in differing.items():
        if old is None:
            typer.echo(f"{folder / name} is missing")
            continue
        before, after = (text.decode(errors="replace").split("\n") for text in (old, files[name]))
        before = [line.removesuffix("\r") for line in before]
        path = str(folder / name)
        diff = difflib.unified_diff(before, after, path, f"{path} (generated)", lineterm="")
        typer.echo("\n".join(diff))
    if differing:
        typer.echo(f"evt: {folder} is out of date; run this again without --check", err=True)
        raise typer.Exit(1)


def _manifest(bundle: Bundle, folder: Path) -> dict[str, object]:
    return {
        "header": str(folder / bundle.header),
        "sources": [
            {"path": str(folder / name), "flags": gencode_flags(target) if target else []}
            for name, target in bundle.sources.items()
        ],
        "cutlass": str(cutlass_include_dir()),
        "depends": list(map(str, dependencies())),
    }
