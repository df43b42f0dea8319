"""The names of cards and of their generations, as people give them for a target."""

import re

# By compute capability. Blackwell has several, which take different kernels, so it is not here.
_NAMES = {
    80: "ampere|a100|a800|a30",
    86: r"a10g?|a16|a2|a40|(rtx ?)?a[2456][05]00|rtx ?30[5-9]0",
    89: r"ada|lovelace|l4|l20|l40s?|rtx ?40[5-9]0|rtx ?\d{4} ada",
    90: "hopper|h100|h200|h800|h20|gh200",
    100: "b100|g?b200",
    103: "g?b300",
    120: r"rtx ?50[5-9]0",
}


def capability_of_card(name: str) -> int | None:
    """90 for "h100", and for "nvidia h100 80gb hbm3", which is what the driver calls it."""
    patterns = {x: rf"(nvidia )?(geforce )?({names})( .*)?" for x, names in _NAMES.items()}
    words = re.sub("[-_]", " ", name)
    return next((x for x, pattern in patterns.items() if re.fullmatch(pattern, words)), None)


def split_cards(text: str) -> list[str]:
    """Two for "A100 H100", and one for "H100 PCIe"."""
    words = text.split()
    return words if words and all(capability_of_card(x.lower()) for x in words) else [text]
