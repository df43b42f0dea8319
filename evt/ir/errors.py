"""The errors that evt raises on purpose, and the source lines that they point at."""

import linecache
from typing import Any, NamedTuple

OTHER_TILE = (
    "this needs elements of the product from another tile. Only the same element, or the two "
    "columns of a pair, can meet. On SM90, with aligned operands, a pair may lie apart: by half of "
    "n, or by one fixed distance. Elsewhere, interleave the weights' columns (`evt.interleave`) "
    "and write `acc[..., 0::2] * acc[..., 1::2]`; for the rest, return `acc` and pass it to a "
    "second kernel as an argument"
)


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Error(Exception):
    """The base of every error that evt raises on purpose."""

    __module__ = "evt"

    def __init_subclass__(cls) -> None:
        # evt's own subclasses are not public, so a traceback shows the name that users can catch.
        if cls.__module__.startswith("evt."):
            cls.__module__, cls.__qualname__ = Error.__module__, Error.__qualname__

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a class by the name that it shows."""
        cls = Error if type(self).__module__ == Error.__module__ else type(self)
        return cls, self.args, vars(self)

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        source = linecache.getline(*self.location).strip()
        return f"{self.location}: {self.message}" + (f"\n    {source}" if source else "")


class TraceError(Error):
    """The function did something that has no meaning on traced values."""


class MissingAttributeError(TraceError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on stand-ins."""


class ShapeError(Error):
    """Shapes or axes do not fit together."""


class FusionError(Error):
    """The function has a meaning, but one pass over the product's tiles cannot compute it."""


class ArgumentError(Error):
    """An argument or option is not what the function or the kernel takes."""


class TargetError(Error):
    """The target, its configuration or the card cannot do what was asked."""


class PassError(Error):
    """The passes cannot be ordered, or one of them broke the graph."""


class BuildError(Error):
    """A kernel could not be compiled or stored."""


class LaunchError(Error):
    """CUDA is missing, or it refused a launch."""
