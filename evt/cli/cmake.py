"""`evt cmake-dir`."""

import filecmp
from importlib import metadata
from pathlib import Path

import typer

import evt


def cmake_dir() -> None:
    """Print the folder of evt's CMake package, for evt_DIR."""
    own = Path(evt.__file__).absolute().with_name("cmake") / "evtConfig.cmake"
    # The copy in the environment's share/ can find that environment's `evt`, which the one in a
    # checkout cannot. But it falls behind when the checkout changes.
    files = (file for x in metadata.distributions(name="evt-compiler") for file in x.files or ())
    copies = (Path(x.locate()).resolve() for x in files if x.match(f"share/cmake/evt/{own.name}"))
    typer.echo(next((x for x in copies if x.is_file() and filecmp.cmp(x, own)), own).parent)
