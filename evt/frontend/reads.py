"""The names that a piece of code can read, from its bytecode."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}


class Reads(NamedTuple):
    globals: frozenset[str]
    cells: frozenset[str]
    attributes: frozenset[str]  # Strings count too, for `hasattr` and `match`.
    modules: frozenset[str]  # As the code's own import statements spell them.


@lru_cache(maxsize=1024)
def find_reads(code: CodeType) -> Reads:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    names: set[str] = set()
    attributes: set[str] = set()
    modules: set[str] = set()
    cells = set(code.co_freevars)
    read_cells: set[str] = set()
    for index, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        if operation == "IMPORT_NAME":
            modules.add(name)
        elif operation == "LOAD_CONST":
            constants = name if isinstance(name, tuple) else (name,)
            attributes.update(text for text in constants if isinstance(text, str))
        elif operation in _GLOBAL_LOADS or operation in _ATTRIBUTE_LOADS or "DEREF" in operation:
            if operation.startswith("STORE") or _is_tally(
                name, instructions[index + 1 : index + 5]
            ):
                continue
            is_global, is_attribute = operation in _GLOBAL_LOADS, operation in _ATTRIBUTE_LOADS
            (names if is_global else attributes if is_attribute else read_cells).add(name)
    # Inner functions read the same cells, and may hand them on.
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            read_cells |= find_reads(inner).cells
    return Reads(*map(frozenset, (names, cells & read_cells, attributes, modules)))


def _is_tally(name: str, following: list[dis.Instruction]) -> bool:
    """Whether a load only serves `x.append(…)`, `x += 1` or `x[0] += 1`.

    Such a record of calls changes with each trace and has no say in the result. If it counted as
    read, any two traces of one function would make each other stale for ever.
    """
    match [("CONST" if x.opname in _CONSTANT_LOADS else x.opname, x.argval) for x in following]:
        case [("LOAD_METHOD" | "LOAD_ATTR", "append"), *_]:
            return True
        case [("CONST", _), ("COPY", 2), ("COPY", 2), *_]:
            return True
        case [("CONST", _), ("BINARY_OP", _), ("STORE_GLOBAL" | "STORE_DEREF", target), *_]:
            return bool(target == name)
        case [("CONST", _), ("BINARY_OP", _), ("SWAP", _), ("STORE_ATTR", _)]:
            return True
    return False
