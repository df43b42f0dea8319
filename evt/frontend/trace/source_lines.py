"""Finds the user's line that asked for an operation, and the variable that gets its result."""

import dis
import sys
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from traceback import walk_stack
from types import CodeType, FrameType
from typing import NamedTuple

from evt.ir.errors import Location

_LIBRARIES = frozenset({"evt", "jax", "numpy", "torch"})
_STORES = frozenset({"STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL"})
_NEUTRAL = frozenset({"EXTENDED_ARG", "NOP", "KW_NAMES"})
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
# How many instructions may lie between a value and its store, as in `u, v = f(x), g(x)`.
_LOOKAHEAD = 40


class Site(NamedTuple):
    location: Location | None
    name: str | None = None  # `name = value`
    unpacked: tuple[str, ...] = ()  # `first, second = value`
    is_returned: bool = False


def is_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    # The recipes are epilogues like any other.
    return module.partition(".")[0] not in _LIBRARIES or module.startswith("evt.recipes")


def find_site() -> Site:
    """The innermost line of the user's code, with the variable to which its value goes."""
    frame = _users_frame()
    if frame is None:
        return Site(None)
    site = target = _site_of(frame)
    while target.is_returned and frame.f_back is not None and is_users(frame.f_back):
        frame = frame.f_back
        target = _site_of(frame)
    return site if target is site else target._replace(location=site.location)


def find_location() -> Location | None:
    frame = _users_frame()
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def find_name(value: object) -> str | None:
    """What the code that is running calls it: a variable, or an attribute of `self`."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "evt.frontend.tracer":
            break
        own = dict(getattr(frame.f_locals.get("self"), "__dict__", {}))
        own |= {**own.get("_parameters", {}), **own.get("_buffers", {})}  # A PyTorch module's.
        named = {f"self.{name}": x for name, x in own.items()}
        named |= {**frame.f_locals, **frame.f_globals} if is_users(frame) else {}
        if name := next((name for name, x in named.items() if x is value), None):
            return name
    return None


def _users_frame() -> FrameType | None:
    """None where the command line made the call: whatever runs that has written none of it."""
    frame = sys._getframe(2)
    while not is_users(frame) and frame.f_back is not None:
        if frame.f_globals["__name__"].startswith("evt.cli."):
            return None
        frame = frame.f_back
    return frame


class _Listing:
    """The instructions of one code object, and the sites found in it so far."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self.offsets = [instruction.offset for instruction in self.instructions]
        self.sites: dict[int, Site] = {}


# By `id`, because hashing a code object reads all of it.
_listings: dict[int, _Listing] = {}


def _site_of(frame: FrameType) -> Site:
    code = frame.f_code
    listing = _listings.get(id(code))
    if listing is None:
        listing = _listings[id(code)] = _Listing(code)
        weakref.finalize(code, _listings.pop, id(code), None)
    site = listing.sites.get(frame.f_lasti)
    if site is None:
        after = bisect_right(listing.offsets, frame.f_lasti)
        running = listing.instructions[after - 1]
        # `f_lineno` scans the line table, which would make a long function quadratic.
        line = (running.positions and running.positions.lineno) or frame.f_lineno
        if running.opname == "PRECALL":  # Python 3.11 may do the whole call here.
            after += 1
        following = listing.instructions[after : after + _LOOKAHEAD]
        site = listing.sites[frame.f_lasti] = _follow(Location(code.co_filename, line), following)
    return site


def _follow(location: Location, instructions: Sequence[dis.Instruction]) -> Site:
    """Follow the value on top of the stack to the instruction that takes it."""
    depth = 0
    for position, instruction in enumerate(instructions):
        stored = _stored_names(instruction)
        if depth < len(stored):
            return Site(location, stored[depth])
        if instruction.opname == "RETURN_VALUE":
            return Site(location, is_returned=depth == 0)
        if instruction.opname == "UNPACK_SEQUENCE" and depth == 0:
            stores = instructions[position + 1 : position + 1 + instruction.argval]
            return Site(location, unpacked=_unpacked_names(stores, instruction.argval))
        if instruction.opname == "SWAP":
            other = instruction.argval - 1
            depth = {0: other, other: 0}.get(depth, depth)
        elif instruction.opcode in _JUMPS:
            break
        elif instruction.opname not in _NEUTRAL:
            depth += dis.stack_effect(instruction.opcode, instruction.arg)
            if depth < 1 and not stored:
                break  # Something else was computed from it.
    return Site(location)


def _stored_names(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opname in _STORES:
        return (instruction.argval,)
    # Since Python 3.13, one instruction can do the work of two.
    count = {"STORE_FAST_STORE_FAST": 2, "STORE_FAST_LOAD_FAST": 1}.get(instruction.opname)
    return tuple(instruction.argval[:count]) if count else ()


def _unpacked_names(stores: Sequence[dis.Instruction], count: int) -> tuple[str, ...]:
    names: tuple[str, ...] = ()
    for instruction in stores:
        if not (stored := _stored_names(instruction)):
            break
        names += stored
    return names[:count]
