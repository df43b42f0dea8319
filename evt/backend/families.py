"""The families of kernels. Each has its node implementations, its plan type and a template."""

from typing import Any

from evt.backend.family import Family
from evt.backend.sm80 import family as sm80
from evt.backend.sm90 import family as sm90
from evt.backend.sm100 import family as sm100

FAMILIES: dict[str, Family[Any]] = {"sm80": sm80.FAMILY, "sm90": sm90.FAMILY, "sm100": sm100.FAMILY}
