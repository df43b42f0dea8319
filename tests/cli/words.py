"""What the tests of the command line have in common."""

import runpy
from pathlib import Path

import evt

OPERANDS = ("bf16[m,k]", "bf16[n,k].T")
BIASED = ("kernels.py:biased", *OPERANDS, "bias=bf16[n]")
A, B = map(evt.spec, OPERANDS)


def function(name, /, **options):
    """One of kernels.py, for comparison with what Python gives."""
    return evt.epilogue(runpy.run_path(str(Path("kernels.py").absolute()))[name], **options)


def contents(folder):
    paths = Path(folder).rglob("*")
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in paths
    }
