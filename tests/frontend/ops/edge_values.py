"""Values at which formulas break, and a comparison with PyTorch that holds at all of them."""

import numpy as np
import torch

import evt

EDGES = np.array(
    [
        *(
            sign * x
            for sign in (1, -1)
            for x in (0, 1e-30, 1e-7, 0.5, 1, 3, 25, 100, 1e9, 1e30, 3e38)
        ),
        *(np.inf, -np.inf, np.nan),
    ],
    np.float32,
)


def fused(function, x, *arguments):
    """The results of the traced and of the final graph, where the product is `x`."""

    def on_zeros(acc, x, *arguments):
        # No product gives an infinity beside a finite number.
        return function(evt.where(acc == 0, x, acc), *arguments)

    epilogue = evt.epilogue(on_zeros, out_dtype=evt.f32, name="edges")
    m, n = x.shape
    a, b = np.zeros((m, 8), np.float16), np.zeros((8, n), np.float16)
    kernel = epilogue.lower(evt.spec("f16[m,k]"), evt.spec(f"f16[k,{n}]", align=1), x, *arguments)
    return [each.reference(a, b, x, *arguments) for each in (epilogue, kernel)]


def in_pytorch(function, *arguments):
    """The results in f32 and in f64. One may overflow or cancel where the other does not."""

    def convert(x, dtype):
        if not isinstance(x, np.ndarray):
            return x
        return torch.tensor(x, dtype=dtype if x.dtype.kind == "f" else None)

    dtypes = torch.float32, torch.float64
    return [function(*(convert(x, dtype) for x in arguments)).numpy() for dtype in dtypes]


def assert_is_one_of(actual, candidates, atol=1e-36):
    """Each element has the leading digits of a candidate's, however small it is."""
    assert all(actual.shape == x.shape for x in candidates)
    with np.errstate(all="ignore"):
        fits = [np.isclose(actual, x.astype(np.float32), 1e-5, atol, True) for x in candidates]
    wrong = ~np.any(fits, axis=0)
    assert not wrong.any(), (np.argwhere(wrong)[:5], actual[wrong][:5], candidates[0][wrong][:5])
