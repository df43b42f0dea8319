"""How a product's matrices lie in memory, and which of a target's kernels can read them so."""

from dataclasses import replace

from evt.backend.targets import SM89, TARGETS, cards_for
from evt.ir import Target
from evt.ir.dims import ONE
from evt.ir.dtypes import f32, i8
from evt.ir.errors import TargetError
from evt.ir.nodes import Access
from evt.ir.product import Product
from evt.ir.spec import VECTOR_BYTES, Spec


def is_k_major(spec: Spec, k_axis: int) -> bool:
    """Whether a (k_axis -1) or b (k_axis -2) is contiguous along k."""
    return contiguous_axis(spec, k_axis) == k_axis


def contiguous_axis(spec: Spec, k_axis: int) -> int | None:
    """-1 or -2. An axis of size 1 will do where no other has stride 1."""
    rank = len(spec.shape)
    if spec.unit_axis is not None and spec.unit_axis >= rank - 2:
        return spec.unit_axis - rank
    return next((axis for axis in (k_axis, -3 - k_axis) if spec.shape[axis] == ONE), None)


def operand_alignment(spec: Spec) -> int:
    """In elements, along the contiguous one of the last two axes."""
    is_last_two = spec.unit_axis is not None and spec.unit_axis >= len(spec.shape) - 2
    return spec.alignment if is_last_two else 1


def fit_target(target: Target, product: Product, *, tf32: bool) -> tuple[Target, str]:
    """The target as this product can use it, and a sentence on which kernel that is and why."""
    operands = [(x.name, x.spec, -1 if x.name == "a" else -2) for x in product.matrices]
    for name, spec, k_axis in operands:
        codes = product.packed and name != "a"  # Only a decoder reads them.
        _check_operand(target, name, replace(spec, dtype=i8) if codes else spec, k_axis, tf32)

    obstacles = (_tma_obstacle(target, *operand) for operand in operands)
    obstacle = next(filter(None, obstacles), None)
    if (nouns := product.peculiarities) and (target.family != "sm90" or obstacle):
        cause = obstacle if target.family == "sm90" else f"the target is {target.name}"
        advice = "; join the weights once, with `torch.cat`" * bool(product.parts)
        raise TargetError(f"{nouns[0]} needs sm90's kernel with TMA, but {cause}{advice}")
    if len({is_k_major(part, -2) for part in product.parts}) > 1:
        raise TargetError("the parts of b must all be contiguous along k, or all along n")
    if (product.gathers or product.decodes) and not is_k_major(product.a, -1):
        raise TargetError(
            "gathered rows, and narrow weights, need a row-major a: make it contiguous"
        )
    if product.gathers and product.a.dtype is f32:
        raise TargetError("only TMA rounds to TF32, and it cannot gather: convert a to f16 or bf16")
    if product.grouped:
        # CUTLASS's own nodes take a tile's first row to be a multiple of its height.
        stores = frozenset((Access.DIRECT, Access.BOX, Access.ROWS))
        loads = stores | {Access.ROW, Access.COLUMN}
        return replace(
            target, loads=loads, stores=stores
        ), "warp-specialised, with TMA, over groups"
    if target.family == "sm80":
        return target, "multistage, with mma.sync"
    if obstacle is None:
        cards = cards_for(target, product.a.dtype)
        return replace(target, architectures=cards), "warp-specialised, with TMA"
    fallback = replace(SM89, name=target.name, architectures=target.architectures)
    return fallback, f"SM80's kernel, which needs no TMA, because {obstacle}"


def _check_operand(target: Target, name: str, spec: Spec, k_axis: int, tf32: bool) -> None:
    if spec.dtype not in target.operand_types:
        able = [other.name for other in TARGETS.values() if spec.dtype in other.operand_types]
        way_out = f"use target {', '.join(able)}, or " if able else ""
        raise TargetError(
            f"{name} is {spec.dtype}, which {target.name} cannot multiply: {way_out}convert it to "
            f"one of {', '.join(map(str, target.operand_types))}"
        )
    if spec.dtype is f32 and not tf32:
        raise TargetError(
            f"{name} is f32, which tensor cores multiply only as TF32, with 10 bits of fraction: "
            "pass tf32=True to accept that, or convert it to f16 or bf16"
        )
    if spec.flexible or spec.default is not None:
        raise TargetError(f"{name} is {spec}, but a and b can be neither flexible nor optional")
    if contiguous_axis(spec, k_axis) is None:
        raise TargetError(
            f"neither of the last two axes of {name} has stride 1: make it contiguous"
        )
    if spec.dtype.size == 1 and not is_k_major(spec, k_axis):
        layout = "row-major" if name == "a" else "the transpose of a row-major (n, k) tensor"
        raise TargetError(f"8-bit operands must be contiguous along k: make {name} {layout}")


def _tma_obstacle(target: Target, name: str, spec: Spec, k_axis: int) -> str | None:
    aligned = operand_alignment(spec) * spec.dtype.size
    if aligned < VECTOR_BYTES:
        return f"{name} is aligned to {aligned} bytes, and TMA needs {VECTOR_BYTES}"
    if target.family == "sm90" and spec.dtype is f32 and not is_k_major(spec, k_axis):
        return f"{name} is TF32 and not contiguous along k"
    return None
