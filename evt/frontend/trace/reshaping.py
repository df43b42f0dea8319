"""Works out a reshape's target shape, and what it says about run-time sizes."""

from evt.frontend.trace.size_guards import assume_at_least, describe
from evt.ir.dims import ONE, ZERO, Dim, Shape, volume
from evt.ir.errors import ShapeError
from evt.ir.sizes import Sizes

_INFERRED = Dim.of(-1)


def infer_shape(sizes: Sizes, source: Shape, target: Shape) -> Shape:
    """`target` with its -1 filled in.

    Equal volumes alone would leave rows and columns tangled. So runs of axes are paired from both
    ends: (m, n) as (-1, 512, 8, 64) gives n = 512 and m / 512, and not m * n / 262144.
    """
    old, new = list(sizes.shape(source)), list(sizes.shape(target))
    is_valid = new.count(_INFERRED) <= 1 and all(
        size == _INFERRED or assume_at_least(sizes, size, ZERO) for size in new
    )
    if is_valid:
        old, new = [x for x in old if x != ONE], [x for x in new if x != ONE]
        for drop_matches in (_drop_identical, _drop_runs):
            for _ in ("right", "left"):
                drop_matches(sizes, old, new)
                old.reverse()
                new.reverse()
        if _INFERRED in new:
            new.remove(_INFERRED)
            rest = sizes.divide(volume(old), volume(new))
            if rest is not None:
                return sizes.shape(tuple(rest if size == _INFERRED else size for size in target))
        elif _unify_volumes(sizes, volume(old), volume(new)):
            return sizes.shape(target)
    raise ShapeError(
        f"cannot reshape {describe(sizes, source)} to {describe(sizes, target)}; "
        "the number of elements must stay the same, and one size may be -1"
    )


def _spare(new: list[Dim]) -> int:
    """How many source axes to leave unpaired. The -1 needs one, or it would be fixed at 1."""
    return new.count(_INFERRED)


def _drop_identical(sizes: Sizes, old: list[Dim], new: list[Dim]) -> None:
    while len(old) > _spare(new) and new and old[-1] == new[-1]:
        del old[-1], new[-1]


def _drop_runs(sizes: Sizes, old: list[Dim], new: list[Dim]) -> None:
    """Drop runs of last axes whose volumes are equal in the example, and make them equal."""
    old_count = new_count = 1
    while old_count <= len(old) - _spare(new) and new_count <= len(new):
        if new[-new_count] == _INFERRED:
            return
        old_volume, new_volume = volume(old[-old_count:]), volume(new[-new_count:])
        old_example, new_example = sizes.example(old_volume), sizes.example(new_volume)
        if not old_example or not new_example:
            return  # An empty example says no more than none.
        if old_example < new_example:
            old_count += 1
        elif old_example > new_example:
            new_count += 1
        else:
            _unify_volumes(sizes, old_volume, new_volume)
            del old[-old_count:], new[-new_count:]
            old_count = new_count = 1


def _unify_volumes(sizes: Sizes, left: Dim, right: Dim) -> bool:
    left, right = sizes.resolve(left), sizes.resolve(right)
    # Without the common factors, `m * n == m * 512` can be solved for n.
    if len(left.terms) == len(right.terms) == 1 and sizes.unify(*(left / right).fraction()):
        return True
    return sizes.unify(left, right)
