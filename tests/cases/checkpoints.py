"""Random layers in each checkpoint format, with the weights that they mean, one at a time.

This shares no code with evt, and follows the formats' own definitions.
"""

import ml_dtypes
import numpy as np

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
BF16 = ml_dtypes.bfloat16


def random_layer(format, k, n, group, *, dtype=np.float16, zeros=True, g_idx=None, seed=0):
    """`g_idx` is None, "plain" or "shuffled"."""
    rng, groups = np.random.default_rng(seed), -(-k // group)

    def words(*shape):
        return rng.integers(-(2**31), 2**31, shape).astype(np.int32)

    if format == "mxfp4":
        blocks = rng.integers(0, 256, (n, k // 32, 16), np.uint8)
        return {"blocks": blocks, "scales": rng.integers(118, 126, (n, k // 32), np.uint8)}
    scales = rng.uniform(0.01, 0.04, (groups, n)).astype(dtype)
    indices = np.arange(k, dtype=np.int32) // group
    indices = rng.permutation(indices) if g_idx == "shuffled" else indices
    if format == "compressed-tensors":
        tensors = {
            "weight_packed": words(n, k // 8),
            "weight_scale": scales.T.copy(),
            "weight_shape": np.array([n, k]),
        }
        tensors |= {"weight_zero_point": words(-(-n // 8), groups)} if zeros else {}
        return tensors | ({"weight_g_idx": indices} if g_idx else {})
    qweight = words(k, n // 8) if format == "awq" else words(k // 8, n)
    tensors = {"qweight": qweight, "qzeros": words(groups, n // 8), "scales": scales}
    return tensors | ({"g_idx": indices} if g_idx else {})


def stacked(layers):
    return {name: np.stack([x[name] for x in layers]) for name in layers[0]}


def decoded(format, tensors, k, n, group):
    """As (k, n) in f32, each rounded to the type of the scales."""
    i, j = np.ogrid[:k, :n]
    if format == "mxfp4":
        code = tensors["blocks"][j, i // 32, i % 32 // 2] >> 4 * (i % 2) & 15
        exponent = tensors["scales"][j, i // 32].astype(int) - 127
        return (np.take(E2M1, code) * 2.0**exponent).astype(np.float32)
    g = tensors.get("g_idx", tensors.get("weight_g_idx", np.arange(k) // group))[i]
    if format == "awq":
        shift = 4 * np.argsort([0, 2, 4, 6, 1, 3, 5, 7])[j % 8]
        q, zero = (tensors[x][y, j // 8] >> shift & 15 for x, y in (("qweight", i), ("qzeros", g)))
        scale = tensors["scales"][g, j]
    elif format == "compressed-tensors":
        q, zero = tensors["weight_packed"][j, i // 8] >> 4 * (i % 8) & 15, 8
        if "weight_zero_point" in tensors:
            zero = tensors["weight_zero_point"][j // 8, g] >> 4 * (j % 8) & 15
        scale = tensors["weight_scale"][j, g]
    else:
        q = tensors["qweight"][i // 8, j] >> 4 * (i % 8) & 15
        word = tensors["qzeros"][g, j // 8].astype(int) + (0x11111111 if format == "gptq" else 0)
        zero = word >> 4 * (j % 8) & 15
        scale = tensors["scales"][g, j]
    return ((q - zero) * scale.astype(float)).astype(scale.dtype).astype(np.float32)


# The format, k, n, the group size, and the options of `random_layer`.
LAYERS = {
    "awq": ("awq", 384, 40, 128, {}),
    "awq_32": ("awq", 96, 16, 32, {"dtype": BF16}),
    "awq_row": ("awq", 160, 8, 160, {}),
    "gptq": ("gptq", 192, 24, 64, {}),
    "gptq_256": ("gptq", 512, 8, 256, {"g_idx": "plain"}),
    "gptq_partial": ("gptq", 576, 16, 128, {}),
    "gptq_reordered": ("gptq", 256, 16, 32, {"g_idx": "shuffled"}),
    "gptq_reordered_partial": ("gptq", 192, 16, 128, {"g_idx": "shuffled"}),
    "gptq_reordered_256": ("gptq", 576, 16, 256, {"g_idx": "shuffled"}),
    "gptq_v2": ("gptq_v2", 256, 16, 128, {"g_idx": "plain"}),
    "symmetric": ("compressed-tensors", 384, 24, 128, {"zeros": False, "dtype": BF16}),
    "symmetric_32": ("compressed-tensors", 96, 13, 32, {"zeros": False}),
    "symmetric_row": ("compressed-tensors", 672, 8, 672, {"zeros": False}),
    "asymmetric": ("compressed-tensors", 128, 21, 64, {}),
    "asymmetric_reordered": ("compressed-tensors", 768, 8, 384, {"g_idx": "shuffled"}),
    "mxfp4": ("mxfp4", 160, 24, 32, {}),
}


def example(name, seed=0):
    """The format, its tensors, and the weights."""
    format, *sizes, options = LAYERS[name]
    tensors = random_layer(format, *sizes, **options, seed=seed)
    return format, tensors, decoded(format, tensors, *sizes)
