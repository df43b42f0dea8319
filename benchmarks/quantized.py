"""Times block FP8 and 4-bit products beside their peers: `python -m benchmarks.quantized`.

Prints Markdown. Each error is relative to float32 on the decoded operands, and should be no larger
than the peer's. DeepGEMM and Humming are installed separately; `--peers` alone leaves all out.
"""

import argparse
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import evt
from benchmarks.steps import print_header, print_row, print_summary
from benchmarks.timing import compare, copies_needed
from benchmarks.workloads import Shape, drawn_shapes
from evt import recipes

BLOCK, EXPERTS = 128, 128
PLAIN = "bf16"


class Operands(NamedTuple):
    """Weights are (n, k), or (experts, n, k), and then each expert has as many rows of x."""

    x: Any
    x_scales: Any
    w: Any
    w_scales: Any


# Does all that can be done ahead, and gives the call that is timed.
Contender = Callable[[Operands], Callable[[], Any]]


def fp8(m: int, n: int, k: int, *experts: int) -> Operands:
    x, w = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((m, k), (*experts, n, k)))
    w_scales = (torch.rand(*experts, n // BLOCK, k // BLOCK) + 0.5) * k**-0.5
    # Contiguous along m, as servers keep them for DeepGEMM.
    return Operands(x, (torch.rand(k // BLOCK, m) + 0.5).T, w, w_scales)


def int4(m: int, n: int, k: int) -> Operands:
    """As compressed-tensors has symmetric weights."""
    words = torch.randint(256, (n, k // 2), dtype=torch.uint8).view(torch.int32)
    scales = (torch.rand(n, k // BLOCK) + 0.5) * k**-0.5 / 4
    return Operands(torch.randn(m, k).bfloat16(), None, words, scales.bfloat16())


def decoded(values: Any, scales: Any) -> Any:
    if scales is None:
        return values.float()
    if values.dtype is torch.int32:
        pairs = values.view(torch.uint8)
        values = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).float() - 8
    scales = scales.repeat_interleave(values.shape[-2] // scales.shape[-2], -2)
    return (values.float().unflatten(-1, (-1, BLOCK)) * scales[..., None]).flatten(-2)


def by_expert(x: Any, given: Operands) -> Any:
    return x.unflatten(0, (*given.w.shape[:-2], -1))


def row_ends(given: Operands) -> Any:
    return (torch.arange(1, len(given.w) + 1) * (len(given.x) // len(given.w))).int()


def gate(acc: Any) -> Any:
    first, second = acc.float().chunk(2, -1)
    return F.silu(first) * second


def gate_to_fp8(acc: Any) -> tuple[Any, Any]:
    blocks = gate(acc).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


@evt.epilogue
def swiglu(acc: Any) -> Any:
    return gate(acc).bfloat16()


def writing(result: Any, call: Callable[[], Any]) -> Any:
    call()
    return result


def with_evt(epilogue: Callable[..., Any], given: Operands) -> Callable[[], Any]:
    x, x_scales, w, w_scales = given
    if x_scales is None:
        b = evt.packed("compressed-tensors", weight_packed=w, weight_scale=w_scales)
        return partial(epilogue, x, b)
    a, b = evt.scaled(x, x_scales, (1, BLOCK)), evt.scaled(w.mT, w_scales.mT, (BLOCK, BLOCK))
    return partial(epilogue, a, evt.grouped(b, row_ends(given)) if w.ndim > 2 else b)


def plain(given: Operands) -> Callable[[], Any]:
    """The product alone, of operands that were never quantised."""
    x, w = decoded(*given[:2]).bfloat16(), decoded(*given[2:]).bfloat16().mT
    return partial(torch._grouped_mm, x, w, row_ends(given)) if w.ndim > 2 else lambda: x @ w


def deep_gemm(given: Operands) -> Callable[[], Any]:
    import deep_gemm as library

    a = given.x, library.get_mn_major_tma_aligned_tensor(given.x_scales)
    d = torch.empty(len(given.x), len(given.w), dtype=torch.bfloat16)
    return partial(writing, d, partial(library.fp8_gemm_nt, a, given[2:], d))


def deep_gemm_and_gate(given: Operands) -> Callable[[], Any]:
    product, after = deep_gemm(given), torch.compile(gate_to_fp8, dynamic=False)
    return lambda: after(product())


def deep_gemm_experts(given: Operands, *, is_masked: bool) -> Callable[[], Any]:
    """Each expert's rows are padded ahead of time, as both of its layouts need."""
    import deep_gemm as library

    (experts, n, _), count = given.w.shape, len(given.x) // len(given.w)
    padding = 0, 0, 0, -count % library.get_mk_alignment_for_contiguous_layout()
    x = F.pad(by_expert(given.x.view(torch.uint8), given), padding).view(given.x.dtype)
    scales = F.pad(by_expert(given.x_scales, given), padding).contiguous()
    d = torch.empty(*x.shape[:2], n, dtype=torch.bfloat16)
    if is_masked:
        a, counts = (
            (x, library.get_mn_major_tma_aligned_tensor(scales)),
            torch.full([experts], count),
        )
        call = partial(library.fp8_m_grouped_gemm_nt_masked, a, given[2:], d, counts.int(), count)
    else:
        a = x.flatten(0, 1), library.get_mn_major_tma_aligned_tensor(scales.flatten(0, 1))
        owners = torch.where(torch.arange(x.shape[1]) < count, torch.arange(experts)[:, None], -1)
        arguments = a, given[2:], d.flatten(0, 1), owners.flatten().int()
        call = partial(library.m_grouped_fp8_gemm_nt_contiguous, *arguments)
    return partial(writing, d[:, :count], call)


def humming(given: Operands) -> Callable[[], Any]:
    from humming.layer import HummingLayer

    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "type": "int"}
    config |= {"num_bits": 4, "strategy": "group", "group_size": BLOCK}
    layer = HummingLayer(len(given.w), given.x.shape[1], config, torch_dtype=torch.bfloat16)
    layer.load_from_tensors({"weight_packed": given.w, "weight_scale": given.w_scales})
    layer.transform()
    return partial(layer, given.x)


def pytorch_int4(given: Operands) -> Callable[[], Any]:
    pairs, scales = given.w.view(torch.uint8), given.w_scales.T
    w = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
    return partial(torch._weight_int4pack_mm, given.x, w, BLOCK, scales_and_zeros)


class Table(NamedTuple):
    title: str
    wanted: str
    shapes: Sequence[Shape]
    make: Callable[..., Operands]
    epilogue: Callable[..., Any]
    peers: Mapping[str, Contender]  # By their library, and after a comma, their variant.
    exact: Callable[[Any], Any] = lambda acc: acc


def in_whole_blocks(m: int, n: int, k: int) -> Shape:
    """Rounded down, so that a gate's halves have whole blocks too."""
    return m, n // 256 * 256, k // BLOCK * BLOCK


def drawn(seed: str, least: Shape, most: Shape, rows: int = 1) -> list[Shape]:
    """`rows` divides m."""
    shapes = drawn_shapes(f"quantized {seed}", 10, least, most)
    return [in_whole_blocks(m * rows, n, k) for m, n, k in shapes]


_LEAST, _MOST = (1, 1024, 1024), (32768, 16384)
_WIDTHS = (7168, 2048), (4096, 7168), (24576, 1536)
_DENSE = [(m, *x) for x in _WIDTHS for m in (16, 128, 4096)] + drawn("fp8", _LEAST, (8192, *_MOST))
TABLES = {
    "fp8": Table(
        "Block FP8",
        "a geometric mean of 1.00, and none above 1.08",
        _DENSE,
        fp8,
        recipes.linear,
        {"DeepGEMM": deep_gemm},
    ),
    "fp8_swiglu": Table(
        "Block FP8, SwiGLU and a block FP8 result",
        "0.92",
        _DENSE,
        fp8,
        recipes.swiglu_block_fp8,
        {"DeepGEMM, and one kernel": deep_gemm_and_gate},
        gate,
    ),
    "fp8_experts": Table(
        f"Block FP8, {EXPERTS} experts",
        "1.03",
        [
            *((m, 1536, 2048) for m in (512, 65536)),
            *drawn("experts", (1, 512, 512), (512, 3072, 3072), rows=EXPERTS),
        ],
        lambda *shape: fp8(*shape, EXPERTS),
        recipes.linear,
        {
            "DeepGEMM, contiguous": partial(deep_gemm_experts, is_masked=False),
            "DeepGEMM, masked": partial(deep_gemm_experts, is_masked=True),
        },
    ),
    "int4": Table(
        "int4 in groups of 128",
        "a geometric mean of 1.03, and none above 1.15",
        [(m, 14336, 4096) for m in (1, 16, 128, 2048)] + drawn("int4", _LEAST, (2048, *_MOST)),
        int4,
        recipes.linear,
        {"Humming": humming, "PyTorch": pytorch_int4},
    ),
    "int4_swiglu": Table(
        "int4 and SwiGLU",
        f"0.55 of {PLAIN}",
        [(m, 14336, 4096) for m in (1, 16)] + drawn("gate", _LEAST, (16, *_MOST)),
        int4,
        swiglu,
        {},
        gate,
    ),
}
LIBRARIES = ("DeepGEMM", "Humming", "PyTorch")


def measure(
    table: Table, shape: Shape, peers: Mapping[str, Contender], device: str
) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's microseconds, and the errors of those that compute the function."""
    torch.compiler.reset()
    contenders = {"evt": partial(with_evt, table.epilogue), **peers, PLAIN: plain}
    with torch.device(device):
        first = table.make(*shape)
        count = copies_needed([x for x in first if x is not None])
        copies = [first, *(table.make(*shape) for _ in range(count - 1))]
        calls = {name: list(map(prepare, copies)) for name, prepare in contenders.items()}
    exact = table.exact(by_expert(decoded(*first[:2]), first) @ decoded(*first[2:]).mT)
    errors = {}
    for name in ("evt", *peers):
        result = calls[name][0]()
        result = decoded(*result) if isinstance(result, tuple) else result.float()
        errors[name] = float((result.reshape(exact.shape) - exact).norm() / exact.norm())
    timed = {name: lambda copy, own=own: own[copy]() for name, own in calls.items()}
    return compare(timed, count), errors


def report(table: Table, libraries: Collection[str], device: str = "cuda") -> None:
    peers = {name: x for name, x in table.peers.items() if name.partition(",")[0] in libraries}
    print(f"\n## {table.title}\n\nWanted: {table.wanted}.")
    columns = ("Fastest peer", "÷ it", "Its error") if peers else ()
    print_header("m×n×k", "evt, µs", f"÷ {PLAIN}", "Error", *columns)
    ratios = []
    for shape in table.shapes:
        times, errors = measure(table, shape, peers, device)
        own, best = times["evt"], min(peers, key=times.__getitem__, default=PLAIN)
        ratios.append(own / times[best])
        theirs = (best, ratios[-1], f"{errors[best]:.3%}") if peers else ()
        print_row(
            "×".join(map(str, shape)), own, own / times[PLAIN], f"{errors['evt']:.3%}", *theirs
        )
    print_summary("the fastest peer" if peers else PLAIN, ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES, default=LIBRARIES)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.only:
        report(TABLES[name], options.peers)
