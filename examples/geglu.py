"""A gated activation of your own: interleave the two weights once, and pair up the columns."""

import numpy as np

import evt


@evt.epilogue
def geglu(acc):
    gate, up = acc[..., 0::2], acc[..., 1::2]
    return evt.gelu(gate) * up


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, gate, up = (rng.standard_normal((rows, 64)).astype(np.float16) for rows in (4, 128, 128))
    weight = evt.interleave(gate, up)

    kernel = geglu.lower(x, weight.T)
    print(kernel.explain())
    print("the result has shape", kernel.reference(x, weight.T).shape)
