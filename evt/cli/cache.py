"""`evt cache`."""

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from evt.build import cache


def list_cache() -> None:
    """List what has been built."""
    entries, root = cache.list_entries(), cache.cache_dir()
    columns = Column("name"), Column("size", justify="right"), Column("folder", overflow="fold")
    table = Table(*columns, box=None, pad_edge=False)
    for entry in entries:
        table.add_row(
            entry.name, decimal(entry.size), Text(str(entry.path.parent.relative_to(root)))
        )
    if entries:
        Console(highlight=False).print(table)
    typer.echo(f"{_total(entries)} in {root}")


def clear_cache() -> None:
    """Remove all that has been built."""
    entries = cache.list_entries()
    cache.clear()
    typer.echo(f"removed {_total(entries)} from {cache.cache_dir()}")


def _total(entries: list[cache.Entry]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries)} {noun} ({decimal(sum(entry.size for entry in entries))})"
