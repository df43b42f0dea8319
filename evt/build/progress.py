"""A sign of life on stderr during slow work."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress(message: str) -> Iterator[None]:
    """Show a spinner on a terminal, and one plain line anywhere else."""
    # Spinners in several threads would overwrite each other.
    if not sys.stderr.isatty() or threading.current_thread() is not threading.main_thread():
        print(f"evt: {message}\n", end="", file=sys.stderr, flush=True)
        yield
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        display.add_task(f"evt: {message}", total=None)
        yield
