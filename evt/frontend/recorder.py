"""Notes which code runs while a function is traced."""

import sys
import sysconfig
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from types import CodeType, FrameType
from typing import Any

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
    if package == "evt":
        return Origin.EVT
    if package in sys.stdlib_module_names:
        # The user's own `select.py` has such a name, but lies elsewhere.
        file = getattr(sys.modules.get(package), "__file__", None)
        is_built_in = file is None and package in sys.modules
        if is_built_in or str(file).startswith(sysconfig.get_path("stdlib")):
            return Origin.LIBRARY
    return Origin.LIBRARY if package in _FRAMEWORKS else Origin.USER


class Recorder:
    def __init__(self) -> None:
        # All by id: code compares by value, and receivers may be unhashable.
        self.user_code: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self.user_receivers: dict[int, object] = {}
        self.library_code: dict[int, CodeType] = {}
        self.library_methods: dict[int, tuple[object, dict[int, CodeType]]] = {}
        # False if a debugger took the hook, so that some code went unseen.
        self.is_complete = True
        self._import: FrameType | None = None

    def run(self, thunk: Callable[[], Any]) -> Any:
        # The trace hook is the cheaper, since it hears only of calls. Debuggers and coverage tools
        # hold it, and profilers the other.
        is_free = sys.gettrace() is None
        get_hook: Any = sys.gettrace if is_free else sys.getprofile
        set_hook: Any = sys.settrace if is_free else sys.setprofile
        previous, hook = get_hook(), self._make_hook()
        set_hook(hook)
        try:
            return thunk()
        finally:
            if get_hook() is not hook:
                self.is_complete = False
            elif hasattr(previous, "enable"):  # `cProfile`'s hook is not a Python callable.
                previous.enable()
            else:
                set_hook(previous)

    def _make_hook(self) -> Callable[[FrameType, str, object], Any]:
        own_modules: set[str | None] = set()

        def hook(frame: FrameType, event: str, _argument: object) -> Any:
            module = frame.f_globals.get("__name__")
            if module in own_modules:
                return None
            if self._import is not None:
                if event == "return" and frame is self._import:
                    self._import = None
            elif event != "call":
                pass
            elif origin(module) is Origin.EVT:
                own_modules.add(module)
            elif frame.f_code.co_name == "_find_and_load":
                # A module's body runs once, whatever changes later.
                self._import = frame
                return hook
            else:
                self._note(frame, origin(module))
            return None

        return hook

    def _note(self, frame: FrameType, origin: Origin) -> None:
        code = frame.f_code
        receiver = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if origin is Origin.USER:
            self.user_code[id(code), id(frame.f_globals)] = code, frame.f_globals
            self.user_receivers[id(receiver)] = receiver
            return
        self.library_code[id(code)] = code
        if receiver is not None:
            _, methods = self.library_methods.setdefault(id(receiver), (receiver, {}))
            methods[id(code)] = code
