"""Values at which a plain formula loses its digits, or a 32-bit integer wraps."""

import numpy as np

import evt
from tests.cases.case import RAGGED, Case, sizes


def masked_softmax(acc, mask):
    groups = (acc + mask).unflatten(-1, (-1, 64))
    return groups.softmax(-1).flatten(-2).float()


def masked_loss(acc, mask, labels):
    return (acc + mask).cross_entropy(labels, reduction="none")


def peaks_beside_log_sums(acc, extreme):
    x = acc + extreme
    return x.amax(-1), evt.logsumexp(x, -1)


def integer_totals(acc, rows, columns):
    return (
        acc.sum(-1),
        acc.sum(0),
        acc.unflatten(-1, (-1, 16)).sum(-1),
        (acc > 0).sum(),
        evt.where(acc > 0, rows * columns, 0),
    )


def _mask(rng, shape, sizes):
    """Rows that are masked wholly, and rows that are masked here and there."""
    share = rng.choice([1, 0.5, 0], (shape[0], 1))
    share[0] = 1
    return np.where(rng.random(shape) < share, -1e9, 0)


def _labels(rng, shape, sizes):
    return np.zeros(shape)


def _mask_but_for_labels(rng, shape, sizes):
    """A loss of 1e9 would hide the errors of the others."""
    mask = _mask(rng, shape, sizes)
    mask[:, 0] = mask.max(-1)
    return mask


def _extremes(rng, shape, sizes):
    """Rows of -inf, rows with one value that is finite or one that is not, and ordinary rows."""
    values = np.zeros(shape)
    values[0::8] = values[1::8] = -np.inf
    for row, value in enumerate((0, np.inf, np.nan, -np.inf), 1):
        values[row::8, rng.integers(shape[1])] = value
    return values


def statistics(acc, offset):
    x, logs = acc + offset, acc.log_softmax(-1)
    return x.var(-1), x[:, 3:-2].std(0, correction=0), -(logs.exp() * logs).sum(-1)


def dropout(acc, seed):
    return evt.where(evt.random(acc, seed) < 0.25, 0, acc / 0.75), evt.random(acc, 2**40)


def row_blocks(acc):
    squares = acc.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).abs().amax((-3, -1))
    return acc.unflatten(-2, (-1, 128)).sum(-2), squares, acc.unflatten(-2, (-1, 4)).argmax(-2)


CASES = [
    Case(
        "row_blocks",
        row_blocks,
        a="bf16[l,m,k]",
        sizes=sizes((128, 128, 64), (384, 384, 72), (2944, 3200, 64), l=2),
    ),
    Case("statistics", statistics, {"offset": 100.0}, sizes=RAGGED[1:], tolerance=1e-4),
    Case("dropout", dropout, {"seed": "i64[]"}),
    Case(
        "masked_softmax",
        masked_softmax,
        {"mask": "f32[m,n]"},
        sizes=sizes((1, 64, 64), (129, 448, 72)),
        targets=("sm80", "sm90"),
        data={"mask": _mask},
    ),
    Case(
        "masked_loss",
        masked_loss,
        {"mask": "f32[m,n]", "labels": "i64[m]"},
        sizes=sizes((1, 64, 64), (129, 504, 72), (300, 3128, 64)),
        targets=("sm90",),
        data={"mask": _mask_but_for_labels, "labels": _labels},
    ),
    Case(
        "peaks_beside_log_sums",
        peaks_beside_log_sums,
        {"extreme": "f32[m,n]"},
        sizes=sizes((8, 64, 64), (129, 1000, 72)),
        targets=("sm90",),
        data={"extreme": _extremes},
    ),
    Case(
        "integer_totals",
        integer_totals,
        {"rows": 32768, "columns": 128256},
        a="i8[m,k]",
        b="i8[n,k].T",
        sizes=sizes((8, 64, 4096), (129, 496, 992)),
        targets=("sm90",),
        data={
            "a": lambda rng, shape, sizes: np.full(shape, 127),
            "b": lambda rng, shape, sizes: np.full(shape[::-1], 127).T,
        },
    ),
]
