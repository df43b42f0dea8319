"""The families of kernels. Each has its node implementations, its configurations and a template."""

from evt.backend.families import sm80, sm90, sm100
from evt.backend.families.family import Family

FAMILIES: dict[str, Family] = {"sm80": sm80.FAMILY, "sm90": sm90.FAMILY, "sm100": sm100.FAMILY}
