"""Notes which code runs while a function is traced."""

import gc
import sys
import sysconfig
from collections.abc import Callable
from enum import Enum, auto
from functools import cache, partial
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from evt.frontend.watch.trust import is_pure, is_pure_builtin

_FRAMEWORKS = frozenset(
    {"cuda", "cupy", "jax", "jaxlib", "ml_dtypes", "networkx", "numpy", "optree", "pycute", "torch"}
)


class Origin(Enum):
    EVT = auto()
    LIBRARY = auto()
    USER = auto()


@cache
def origin(module: str | None) -> Origin:
    package = str(module).partition(".")[0]
    # The second is where a named tuple's `__new__` claims to be from, which reads nothing either.
    if package == "evt" or package.startswith("namedtuple_"):
        return Origin.EVT
    if package in sys.stdlib_module_names:
        # The user's own `select.py` has such a name, but lies elsewhere.
        file = getattr(sys.modules.get(package), "__file__", None)
        is_built_in = file is None and package in sys.modules
        if is_built_in or str(file).startswith(sysconfig.get_path("stdlib")):
            return Origin.LIBRARY
    return Origin.LIBRARY if package in _FRAMEWORKS else Origin.USER


# Pieces of code, each with its globals.
Codes = dict[tuple[int, int], tuple[CodeType, dict[str, Any]]]


class Recorder:
    def __init__(self, on_new_code: Callable[[], None]) -> None:
        """`on_new_code` is called before each piece of the user's code first runs."""
        # All by id: code compares by value, and receivers may be unhashable.
        self.user_code: Codes = {}
        self.user_receivers: dict[int, object] = {}
        self.library_code: dict[int, CodeType] = {}
        self.library_methods: dict[int, tuple[object, Codes]] = {}
        # False if some code went unseen, or the user's code called what may read anything.
        self.is_complete = True
        self._on_new_code = on_new_code
        # A frame whose doings do not count, and the events of it that end this.
        self._skipped: tuple[FrameType, tuple[str, ...]] | None = None

    def run(self, thunk: Callable[[], Any]) -> Any:
        # Unlike the trace hook, this one also hears of calls into C.
        previous: Any = sys.getprofile()
        if hasattr(previous, "enable"):  # `cProfile`'s hook is not a Python callable.
            restore = previous.enable
        elif previous is None or callable(previous):
            restore = partial(sys.setprofile, previous)
        else:
            self.is_complete = False
            return thunk()
        hook, was_collecting = self._make_hook(), gc.isenabled()
        gc.disable()  # Its callbacks and finalizers would pass for calls that the function makes.
        sys.setprofile(hook)
        try:
            return thunk()
        finally:
            if sys.getprofile() is hook:
                restore()
            else:
                self.is_complete = False
            if was_collecting:
                gc.enable()

    def _make_hook(self) -> Callable[[FrameType, str, object], None]:
        own_modules: set[str | None] = set()

        def hook(frame: FrameType, event: str, callee: object) -> None:
            module = frame.f_globals.get("__name__")
            if module in own_modules:
                return
            if self._skipped is not None:
                if frame is self._skipped[0] and event in self._skipped[1]:
                    self._skipped = None
            elif event == "c_call":
                if callee is print:  # In a notebook, much Python runs behind it.
                    self._skipped = frame, ("c_return", "c_exception")
                elif origin(module) is Origin.USER and not is_pure_builtin(callee):
                    self.is_complete = False
            elif event != "call":
                pass
            elif origin(module) is Origin.EVT:
                own_modules.add(module)
            elif frame.f_code.co_name == "_find_and_load":
                self._skipped = frame, ("return",)  # A module's body runs only once.
            else:
                self._note(frame, module)

        return hook

    def _note(self, frame: FrameType, module: str | None) -> None:
        code = frame.f_code
        key, entry = (id(code), id(frame.f_globals)), (code, frame.f_globals)
        receiver = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if origin(module) is Origin.USER:
            self.user_receivers[id(receiver)] = receiver
            if key not in self.user_code:
                self.user_code[key] = entry
                self._on_new_code()
            return
        callers = (_module_of(caller) for caller, _ in walk_stack(frame.f_back))
        client = next((name for name in callers if origin(name) is not Origin.LIBRARY), "")
        if origin(client) is Origin.EVT and not str(client).startswith((__name__, "evt.recipes")):
            return  # What evt itself asks of a library reads nothing of the user's.
        self.library_code[id(code)] = code
        if receiver is not None:
            self.library_methods.setdefault(id(receiver), (receiver, {}))[1][key] = entry
        is_direct = frame.f_back is not None and origin(_module_of(frame.f_back)) is Origin.USER
        if is_direct and not is_pure(module, code.co_qualname):
            self.is_complete = False


def _module_of(frame: FrameType) -> str | None:
    return frame.f_globals.get("__name__")
