"""A built kernel's C functions: the same ones that a C++ program calls."""

import ctypes
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from evt.backend.interface import Interface
from evt.ir.errors import ArgumentError, BuildError, Error, LaunchError, TargetError

_ERRORS = {1: ArgumentError, 2: TargetError}


class Launcher:
    def __init__(self, library: Path, interface: Interface) -> None:
        try:
            # Local, because the variants of one epilogue all export the same names.
            loaded = ctypes.CDLL(str(library), mode=ctypes.RTLD_LOCAL)
        except OSError as error:
            raise BuildError(f"the kernel was built, but cannot be loaded: {error}") from None
        self.library = library
        self.interface = interface
        self._loaded = loaded

        self.workspace_size = loaded[f"{interface.name}_workspace_size"]
        self.workspace_size.argtypes = (ctypes.c_char_p,)
        self.workspace_size.restype = ctypes.c_size_t

        self.launch = loaded[f"{interface.name}_launch"]
        self.launch.argtypes = (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
        self.launch.restype = ctypes.c_int

        self.last_message = loaded[f"{interface.name}_error"]
        self.last_message.argtypes = ()
        self.last_message.restype = ctypes.c_char_p

    @cached_property
    def clear_tail(self) -> Callable[[bytes, int, int, int, int], int]:
        """Only a grouped product has it: (arguments, result, rows, bytes in a row, stream)."""
        function = self._loaded[f"{self.interface.name}_clear_tail"]
        address, size = ctypes.c_void_p, ctypes.c_int64
        function.argtypes = (ctypes.c_char_p, address, size, size, address)
        function.restype = ctypes.c_int
        return function

    def error(self, status: int) -> Error:
        """What to raise for the status that `launch` has just returned in this thread."""
        return _ERRORS.get(status, LaunchError)(self.last_message().decode(errors="replace"))
