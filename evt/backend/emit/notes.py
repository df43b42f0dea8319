"""What the C header says of the operands whose spec does not tell their meaning."""

from evt.ir.packing import layout_text
from evt.ir.product import Product
from evt.ir.spec import Parameter
from evt.ir.variants import Code, block_shape

_INDICES = {
    "offsets": "Where each group's rows end.",
    "a.rows": "The row of a that each row of the product takes. One out of range reads zeros.",
    "b.order": "The column of a that goes with each step of b along k.",
}
_WORDS = {
    Code.INT4: "two groups' {} scales",
    Code.INT4_WITH_ZERO: "a group's {} scale and its zero point",
    Code.E2M1: "four groups' exponents",
}


def notes_on(product: Product, parameter: Parameter) -> list[str]:
    """A line for each sentence."""
    return _note(product, parameter).splitlines() if parameter in product.operands else []


def _note(product: Product, operand: Parameter) -> str:
    name, _, role = operand.name.partition(".")
    packed = product.packed if name[0] == "b" else None
    if packed and not role:
        return (
            f'Two 4-bit weights in each byte, in the layout "{layout_text(packed)}".\n'
            "That is not a checkpoint's order: the function that packs is below."
        )
    if role != "scales":
        return _INDICES.get(operand.name, "")
    block = block_shape(product.variants, name)
    assert block is not None
    values = next(x.spec for x in product.matrices if x.name == name)
    sizes = (values.shape[-2], product.k) if name == "a" else (product.k, values.shape[-1])
    counts = "".join(
        f"\nSet {count} to ceil({size.grouped()} / {length})."
        for count, size, length in zip(operand.spec.shape[-2:], sizes, block, strict=True)
        if count.symbol and length > 1
    )
    if packed:
        held = _WORDS[packed.code].format(packed.dtype)
        return f"A word for each {packed.span} steps of a column, which holds {held}.{counts}"
    return f"Each multiplies a block of {block[0]} x {block[1]} in {name}.{counts}"
