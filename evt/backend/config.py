"""How a kernel is tiled and scheduled, apart from what it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from evt.ir.errors import TargetError

_LENGTHS = {"tile": (3, 2), "cluster": (2, 3), "warps": (3,)}
_EXAMPLES = {"tile": (128, 256, 64), "cluster": (2, 1), "warps": (2, 2, 1)}
_CHOICES = {"schedule": ("cooperative", "pingpong"), "raster": ("m", "n")}
_SWITCHES = ("stream_k", "fast_accum", "swap_operands")


@dataclass(frozen=True, repr=False)
class Config:
    """evt chooses whatever is left as None. A target ignores the fields that are not its own."""

    tile: tuple[int, ...] | None = None  # A block's rows, columns and, if given, depth.
    stages: int | None = None  # Of the main loop's pipeline.
    epilogue_stages: int | None = None  # Buffers for each stored tile.
    # FP8 only: leave the sums in the tensor cores' short accumulators. Faster, and less exact.
    fast_accum: bool | None = None

    # SM90 and SM100.
    cluster: tuple[int, int] | None = None
    subtile_columns: int | None = None  # How many columns the epilogue takes at a time.

    # SM90.
    schedule: str | None = None
    load_stages: int | None = None  # Buffers for each loaded tile.
    raster: str | None = None  # The axis along which blocks follow each other (None: the shorter),
    panel: int | None = None  # and how many clusters abreast.

    # SM80 and SM89.
    warps: tuple[int, int, int] | None = None  # How many share a tile's rows, columns and depth.

    # All but SM100.
    stream_k: bool | None = None  # Split tiles along k where whole ones would leave blocks idle.

    # SM90. Multiply (b.T @ a.T).T, so that a tile can have any multiple of 8 rows.
    swap_operands: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, _checked(name, value))

    @classmethod
    def of(cls, value: "Config | Mapping[str, Any] | None") -> "Config":
        if value is None or isinstance(value, Config):
            return value or cls()
        names = [field.name for field in fields(cls)]
        if not isinstance(value, Mapping) or not set(value) <= set(names):
            raise TargetError(
                f"config takes an evt.Config, or a dict of {', '.join(names)}; not {value!r}"
            )
        return cls(**value)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: "Config") -> "Config":
        return replace(defaults, **self.given())

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def _checked(name: str, value: Any) -> Any:
    def is_count(number: object) -> bool:
        return type(number) is int and number > 0

    if name in _LENGTHS:
        length = _LENGTHS[name][0]
        are_counts = isinstance(value, tuple | list) and all(map(is_count, value))
        # CUTLASS writes a cluster as (m, n, 1).
        if are_counts and len(value) in _LENGTHS[name] and set(value[length:]) <= {1}:
            return tuple(value[:length])
        wanted = f"{length} positive integers, as in {_EXAMPLES[name]}"
    elif name in _CHOICES:
        if str(value).lower() in _CHOICES[name]:
            return value.lower()
        wanted = " or ".join(map(repr, _CHOICES[name]))
    elif name in _SWITCHES:
        if isinstance(value, bool):
            return value
        wanted = "True or False"
    elif is_count(value):
        return value
    else:
        wanted = "a positive integer"
    raise TargetError(f"config's {name} must be {wanted}, not {value!r}")


class MisfitError(TargetError):
    """A configuration breaks a rule of its kernel. After a colon, the rule says what to change."""

    def __init__(self, config: Config, rule: str) -> None:
        super().__init__(f"{config} does not work here: {rule}")
        self.rule = rule


def require(condition: object, config: Config, rule: str) -> None:
    if not condition:
        raise MisfitError(config, rule)
