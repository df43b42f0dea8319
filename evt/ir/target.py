"""What a kind of GPU can do, as data. The targets themselves are in `evt.backend.targets`."""

from dataclasses import dataclass

from evt.ir.dtypes import DType
from evt.ir.nodes import Access


@dataclass(frozen=True)
class Target:
    name: str
    # Which kernels and node implementations it uses: "sm80", "sm90" or "sm100".
    family: str
    # The compute capabilities that run its kernels, as in 90 for 9.0, and nvcc's name for each.
    architectures: tuple[tuple[int, str], ...]
    shared_memory: int  # Bytes per thread block, on the smallest card that it serves.
    operand_types: tuple[DType, ...]
    loads: frozenset[Access]
    stores: frozenset[Access]
    # Whether a TILE, and D in particular, may be contiguous along m.
    column_major_tiles: bool
    column_major_d: bool
    # Whether a ROW or a COLUMN may be absent or a single value at launch, and of any alignment.
    flexible_vectors: bool
    # Whether they may also be any view that varies along only their own axis, and l.
    viewed_vectors: bool
    # The bytes of one row of a subtile, summed over all tiles that go through shared memory, for
    # which there is room. None where tiles do not go that way.
    staged_row_bytes: int | None
    # The most neighbouring columns that a reduction can feed back into.
    widest_group: int
    # Whether its main loop can take b's columns in runs, from anywhere in one tensor or several.
    loads_runs: bool = False
