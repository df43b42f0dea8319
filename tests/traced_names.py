"""The manual's table of what traces, made from the tables that the tracer itself uses."""

import re

import evt
from evt.frontend.ops.dispatch import METHODS, NUMPY, TORCH

TABLE = re.compile(r"^\| Library \| Names \|\n(?:\|.*\n)+", re.MULTILINE)


def _is_evts_operation(name):
    module = getattr(getattr(evt, name), "__module__", "")
    return module.startswith("evt.frontend.ops.") and name != "define_op"


def _as_written(name):
    """The tracer sees a function's `__name__`, which is not always what one types."""
    return name.replace("linalg_", "linalg.").replace("log_sigmoid", "logsigmoid")


def table():
    rows = {
        "evt, as `evt.NAME`": filter(_is_evts_operation, evt.__all__),
        "PyTorch or NumPy": TORCH.keys() & NUMPY.keys(),
        "Only PyTorch": TORCH.keys() - NUMPY.keys(),
        "Only NumPy": NUMPY.keys() - TORCH.keys(),
        "Only as a tensor's method": METHODS.keys() - TORCH.keys(),
    }
    lines = ["| Library | Names |", "|---|---|"]
    for library, names in rows.items():
        shown = sorted(_as_written(name) for name in names if not name.startswith("__"))
        lines.append(f"| {library} | `{'` `'.join(shown)}` |")
    return "\n".join(lines) + "\n"
