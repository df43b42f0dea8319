"""How a graph is to be compiled. `evt.epilogue` says what each option means."""

from collections.abc import Callable
from dataclasses import dataclass, field

from evt.backend.config import Config
from evt.ir import Graph, Target
from evt.ir.dtypes import DType
from evt.passes.manager import Pass


@dataclass(frozen=True)
class Options:
    target: Target | None = None
    name: str | None = None
    out_dtype: DType | None = None
    config: Config = field(default_factory=Config)
    fast_math: bool = True
    tf32: bool = False
    tune: bool = False
    passes: tuple[Pass, ...] = ()
    dump: Callable[[str, Graph], None] | None = None
    recompute: bool = False
    # Not for users. The rows of each chunk of a loss, where time counts before memory.
    chunk_rows: int = 0
