"""The kernel's decoders, run on the host, give each weight the value that its format defines."""

import numpy as np
import pytest

from evt.ir.dtypes import bf16, convert, e4m3, e5m2, f16, i8
from evt.ir.packing import pack_codes, pack_scales, unpack
from evt.ir.variants import Code, Packed
from tests.backend.test_schedules import printed_by

K, N = 416, 320
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def four_bits(code, group, dtype, half=None):
    def make(rng, width):
        codes, shape, zeros = (
            rng.integers(0, 16, (K, width), np.uint8),
            (-(-K // group), width),
            None,
        )
        if code is Code.E2M1:
            scales = rng.integers(0, 256, shape, np.uint8)
            factors = np.where(scales == 255, np.nan, 2.0 ** (scales.astype(int) - 127))
            values = E2M1[codes]
        else:
            scales = convert(rng.standard_normal(shape), dtype)
            zeros = rng.integers(0, 17, shape) if code is Code.INT4_WITH_ZERO else None
            factors = scales.astype(float)
            values = codes - (8.0 if zeros is None else zeros.repeat(group, 0)[:K])
        weights = convert(values * factors.repeat(group, 0)[:K], dtype)
        stored = pack_codes(codes), pack_scales(code, scales, zeros)
        assert_same(unpack(Packed(code, group, dtype), *stored), weights)
        return *stored, convert(weights, half or dtype)

    return make


def eight_bits(dtype, lines, half):
    def make(rng, width):
        values = rng.integers(0, 256, (K, width), np.uint8).view(dtype.numpy)
        scales = rng.standard_normal((-(-K // 128), -(-width // lines)), np.float32)
        factors = scales.repeat(128, 0).repeat(lines, 1)[:K, :width]
        return values, scales, convert(values.astype(np.float32) * factors, half)

    return make


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


# As in decode_check.cu: the weights, whether their halves pair up, and how many parts they have.
KERNELS = [
    (four_bits(Code.INT4, 128, bf16), False, 1),
    (four_bits(Code.INT4, 32, f16), True, 1),
    (four_bits(Code.INT4_WITH_ZERO, 64, f16), True, 2),
    (four_bits(Code.INT4_WITH_ZERO, 128, bf16), False, 2),
    (four_bits(Code.E2M1, 32, bf16), False, 1),
    (four_bits(Code.E2M1, 32, bf16, f16), True, 2),
    (eight_bits(e4m3, 128, bf16), True, 1),
    (eight_bits(e5m2, 128, f16), True, 2),
    (eight_bits(i8, 1, bf16), False, 1),
]


@pytest.mark.nvcc
def test_each_register_gets_its_weights(tmp_path):
    rng, given, expected = np.random.default_rng(0), b"", []
    for make, pairs, count in KERNELS:
        with np.errstate(all="ignore"):
            parts = [make(rng, N // count) for _ in range(count)]
        given += b"".join(codes.T.tobytes() + words.tobytes() for codes, words, _ in parts)
        weights = np.concatenate([x for _, _, x in parts], -1)
        expected.append(np.stack(np.split(weights, 2, -1), -1).reshape(K, N) if pairs else weights)
    (tmp_path / "given").write_bytes(given)
    printed_by("decode_check.cu", tmp_path, tmp_path / "given", tmp_path / "found")
    found = np.fromfile(tmp_path / "found", np.uint16).reshape(-1, K, N)
    for bits, weights in zip(found, expected, strict=True):
        assert_same(bits.view(weights.dtype), weights)
