"""A built kernel's C functions: the same ones that a C++ program calls."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any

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
        self.workspace_size = self._function("workspace_size", c_size_t, c_char_p)
        self.launch = self._function("launch", c_int, c_char_p, c_void_p, c_size_t, c_void_p)
        self.last_message = self._function("error", c_char_p)

    @cached_property
    def clear_tail(self) -> Any:
        """Only a grouped product has it: (arguments, result, rows, bytes in a row, stream)."""
        return self._function("clear_tail", c_int, c_char_p, c_void_p, c_int64, c_int64, c_void_p)

    def _function(self, name: str, result: Any, *parameters: Any) -> Any:
        function = self._loaded[f"{self.interface.name}_{name}"]
        function.restype, function.argtypes = result, parameters
        return function

    def error(self, status: int) -> Error:
        """What to raise for the status that `launch` has just returned in this thread."""
        return _ERRORS.get(status, LaunchError)(self.last_message().decode(errors="replace"))
