"""The names that a piece of code can read, from its bytecode."""

import dis
import re
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
# These tell nothing of a tensor's values.
_DESCRIPTIONS = {"shape", "dtype", "device", "ndim", "dim", "size", "numel"}
# What follows `getattr` in `getattr(x.y, "name", default)`.
_LITERAL_GETATTR = re.compile(r"LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_(?!ATTR)\w+ )?(PRE)?CALL")


class Reads(NamedTuple):
    globals: frozenset[str]
    cells: frozenset[str]
    attributes: frozenset[str]  # Strings count too, for `hasattr` and `match`.
    modules: frozenset[str]  # As the code's own import statements spell them.
    used: frozenset[str]  # Those of all these names that serve for more than a `.shape` or such.


@lru_cache(maxsize=1024)
def find_reads(code: CodeType) -> Reads:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    names: set[str] = set()
    cells: set[str] = set()
    attributes: set[str] = set()
    modules: set[str] = set()
    used: set[str] = set()
    loads = {
        **dict.fromkeys(_GLOBAL_LOADS, names),
        **dict.fromkeys(_CELL_LOADS, cells),
        **dict.fromkeys(_ATTRIBUTE_LOADS, attributes),
        "IMPORT_NAME": modules,
    }
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname == "LOAD_CONST":
            constants = name if isinstance(name, tuple) else (name,)
            texts = {text for text in constants if isinstance(text, str)}
            attributes |= texts
            used |= texts
        elif instruction.opname == "MATCH_CLASS" and instruction.arg:
            attributes.add("__dict__")  # A pattern by position does not name what it reads.
        elif instruction.opname in loads:
            following = instructions[index + 1 : index + 9]
            if name == "getattr" and _LITERAL_GETATTR.match(" ".join(x.opname for x in following)):
                name = "hasattr"  # It reaches no further than that.
            if not _is_tally(name, following[:4]):
                loads[instruction.opname].add(name)
            if following[0].opname not in _ATTRIBUTE_LOADS or (
                following[0].argval not in _DESCRIPTIONS
            ):
                used.add(name)
    # Inner functions may outlive this call with its cells.
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            cells |= find_reads(inner).cells
            used |= find_reads(inner).used
    cells.intersection_update(code.co_freevars)
    return Reads(*map(frozenset, (names, cells, attributes, modules, used)))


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
