"""The way out of a refusal, where that depends on what the user wrote."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import combinations

from evt.frontend.trace.size_guards import describe, describe_size
from evt.ir.dims import ONE, Dim, Shape
from evt.ir.sizes import Sizes

_OUTSIDE = "return its input, and apply it outside the epilogue"
_INSTEAD = {
    name: advice
    for names, advice in {
        "hstack vstack": "write `torch.cat` or `np.concatenate`",
        "matmul dot linear mm bmm einsum addmm baddbmm mv inner outer tensordot vecdot": (
            "only the first parameter can be a matrix product"
        ),
        "item tolist numpy cpu": "a traced value has no data; return it from the function",
        "rand_like randn_like bernoulli multinomial exponential gumbel_softmax": (
            "evt.random(x, seed) gives uniform numbers"
        ),
        "arange": "evt.iota(x, dim) gives coordinates",
        "scatter index_put index_copy": "return evt.scatter(values, indices)",
        "scatter_add scatter_reduce bincount at": (
            "evt.scatter stores rows by index, and `.index_add(0, evt.group(acc), x)` sums each "
            f"group's, but evt combines no others; {_OUTSIDE}"
        ),
        "index_select take": "write `table[indices]`",
        "repeat tile repeat_interleave": "use `.expand`, and then `.flatten`",
        "diag diagonal trace": "compare evt.iota of two axes, and choose with evt.where",
        "sort argsort kthvalue median quantile mode partition argpartition": (
            f"of an order, evt finds only the ends, with `.amax`, `.argmax` and `.topk`; {_OUTSIDE}"
        ),
        "cumsum cumprod cummax cummin logcumsumexp accumulate diff flip roll": (
            f"it needs elements that other threads hold; {_OUTSIDE}"
        ),
        "nonzero argwhere masked_select unique": (
            "its shape would depend on data; keep the shape with evt.where"
        ),
        "group_norm instance_norm batch_norm var_mean std_mean": (
            "write it with `.mean` and `.var`. They can feed back over a short group of columns; "
            "for longer axes, return them, and finish in the next kernel"
        ),
        "reduce nansum nanmean count_nonzero": (
            "write it with a reduction such as `.sum` or `.amax`"
        ),
    }.items()
    for name in names.split()
}


def for_unknown_function(name: str, known: Iterable[str]) -> str:
    """`name` may be a ufunc's method, such as `add.reduce`, or in place, such as `index_add_`."""
    if advice := _INSTEAD.get(name.rpartition(".")[2].removesuffix("_")):
        return advice
    advice = (
        "if it works element by element, write it in terms of evt's functions or add it with "
        f"evt.define_op; if not, {_OUTSIDE}"
    )
    close = get_close_matches(name, known, 1, cutoff=0.85)
    return f"{advice} (or did you mean `{close[0]}`?)" if close else advice


def for_broadcast(sizes: Sizes, longer: Shape, shorter: Shape, axis: int) -> str:
    """For two shapes that differ along `axis`, which counts from the right."""
    longer, shorter = sizes.shape(longer), sizes.shape(shorter)
    pair = " and ".join(describe_size(sizes, x[axis]) for x in (longer, shorter))
    problem = f"axes line up from the right, and along axis {axis} the sizes are {pair}"
    repair = next(_repairs(sizes, longer, shorter, axis), "they must be equal, or one must be 1")
    return f"{problem}; {repair}"


def _repairs(sizes: Sizes, longer: Shape, shorter: Shape, axis: int) -> Iterator[str]:
    """Changes after which the shapes would fit, the likeliest first."""

    def value(size: Dim) -> Dim:
        example = sizes.example(size)
        return size if example is None else Dim.of(example)

    def fits(left: Shape, right: Shape) -> bool:
        pairs = zip(map(value, left[::-1]), map(value, right[::-1]), strict=False)
        return all(x == y or ONE in (x, y) for x, y in pairs)

    for places in combinations(range(len(longer))[::-1], len(shorter)):
        spread = dict(zip(places[::-1], shorter, strict=True))
        axes = range(min(places), len(longer))
        if fits(longer, tuple(spread.get(x, ONE) for x in axes)):
            subscript = ", ".join(":" if x in spread else "None" for x in axes)
            yield f"index the one of shape {describe(sizes, shorter)} with `[{subscript}]`"
    for own, other in ((shorter, longer), (longer, shorter)):
        if len(own) > 1 and fits((*own[:-2], own[-1], own[-2]), other):
            yield f"transpose the one of shape {describe(sizes, own)} with `.mT`"
    for own, other in ((shorter, longer), (longer, shorter)):
        part, whole = value(own[axis]), value(other[axis])
        if whole == part * 2 and axis == -1:
            yield (
                f"to match one column of each pair, index the one of shape "
                f"{describe(sizes, other)} with `[..., 0::2]` or `[..., 1::2]`"
            )
        if part.constant and whole.constant and part.divides(whole):
            yield (
                f"to repeat the shorter, split the one of shape {describe(sizes, other)} "
                f"with `.unflatten({axis}, (-1, {part}))`"
            )
    if all(value(x[axis]).symbol for x in (longer, shorter)):
        yield "if they are always equal, give them one name of your own in the specs"
