"""The one place where users' names and text become C++."""

import re
import unicodedata
from collections.abc import Iterable

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using
    virtual void volatile wchar_t while xor xor_eq
"""
# Lower-case macros of the C library and the compilers, and what generated code itself refers to.
_TAKEN = """
    assert complex errno i386 imaginary linux math_errhandling noreturn sched_priority st_atime
    st_ctime st_mtime stderr stdin stdout unix I
    cute cutlass evt std int32_t int64_t int8_t uint8_t size_t
"""
_RESERVED = frozenset((_KEYWORDS + _TAKEN).split())


def identifier(text: str) -> str:
    """A C identifier that resembles `text`: `quant.scale` gives `quant_scale`, and `β` `beta`."""
    words = re.findall("[A-Za-z0-9]+", "".join(map(_to_ascii, text)))
    name = "_".join(words) or "value"
    # Macros have capitals, so only a lone letter keeps its case.
    name = name if len(name) == 1 else name.lower()
    return f"v{name}" if name[0].isdigit() else name


def type_name(*texts: str) -> str:
    words = (word for text in texts for word in identifier(text).split("_"))
    return "".join(word.capitalize() for word in words)


def comment(text: str) -> str:
    """One line of `text` that is safe after `//`."""
    printable = "".join(c if c.isprintable() else " " for c in text).rstrip()
    # A final backslash, or its trigraph, would join the next line to the comment.
    return f"{printable} //" if printable.endswith(("\\", "??/")) else printable


def string_literal(text: str) -> str:
    plain = re.compile(r"[A-Za-z0-9 _.,:;()\[\]'*/+%<>=|^-]")
    escaped = (
        chr(b) if plain.match(chr(b)) else f"\\{b:03o}" for b in text.encode(errors="replace")
    )
    return f'"{"".join(escaped)}"'


def _to_ascii(character: str) -> str:
    if character.isascii():
        return character
    plain = unicodedata.normalize("NFKD", character).encode("ascii", "ignore").decode()
    greek = re.fullmatch(r"GREEK \w+ LETTER (\w+)", unicodedata.name(character, ""))
    return plain or (greek[1] if greek else f"u{ord(character):04x}")


class Scope:
    """Hands out names that differ from each other and from every reserved word."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_") -> None:
        self._separator = separator
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    def claim(self, *choices: str) -> str:
        """The first that is free. Where none is, the last gets a number."""
        wanted = next((x for x in choices if x not in self._taken), choices[-1])
        name = f"{wanted}_" if wanted in _RESERVED else wanted
        while name in self._taken:
            suffix = self._next_suffix.get(wanted, 2)
            self._next_suffix[wanted] = suffix + 1
            name = f"{wanted}{self._separator}{suffix}"
        self._taken.add(name)
        return name
