"""Puts the PTX of pointwise math into the holes of a skeleton's PTX. See templates/hole.j2."""

import re
from collections.abc import Mapping

_HOLE = re.compile(r"// evt hole (\w+) (.*)")
_ENTRY = re.compile(r"^\.visible \.entry evt_fill_(\w+)\(\s*\)\s*\{$(.*?)^\}$", re.M | re.S)
_DECLARED = re.compile(r"\.reg\s+\.\w+\s+%([a-z]+)<\d+>;")
# Whatever reaches beyond a thread's own registers, or is a directive that we do not know.
_FOREIGN = re.compile(
    r"\b(call|ld|ldu|st|atom|red|cvta|exit|trap|brx)\b[\s.]|(?<![\w.])\.(?!reg\b|pragma\b|[bfsu]\d|pred\b)"
)


class CannotSplice(Exception):
    """The kernel needs a whole compile. The message says why."""


def read_fillings(math: str) -> dict[str, str]:
    """For each hole, a block of PTX in which `<i>` stands for its i-th register."""
    outside = _without_comments(_ENTRY.sub("", math))
    if not re.fullmatch(r"(\s*\.(version|target|address_size) .*)*\s*", outside):
        raise CannotSplice("the math has functions or tables of its own")
    return {name: _as_block(body) for name, body in _ENTRY.findall(math)}


def splice(skeleton: str, fillings: Mapping[str, str]) -> str:
    def fill(hole: re.Match[str]) -> str:
        registers = hole[2].split()
        return re.sub(r"(?<= )<(\d+)>", lambda end: registers[int(end[1])], fillings[hole[1]])

    if missing := {name for name, _ in _HOLE.findall(skeleton)} - fillings.keys():
        raise CannotSplice(f"the PTX of {min(missing)} was not found")
    return _HOLE.sub(fill, skeleton)


def _as_block(body: str) -> str:
    body = _without_comments(body.replace("// evt end ", ""))
    if foreign := _FOREIGN.search(body):
        raise CannotSplice(f"the math needs more than registers: it has `{foreign[0].strip()}`")
    # A block's names are its own, but they must not hide the skeleton's.
    for prefix in _DECLARED.findall(body):
        body = re.sub(rf"%{prefix}(?=[\d<])", f"%evt_{prefix}", body)
    body = body.replace("$L__", "$evt_").rstrip().removesuffix("ret;")
    body, returns = re.subn(r"\bret;", "bra $evt_end;", body)
    return "{" + body + ("\n$evt_end:" if returns else "") + "\n\t}"


def _without_comments(ptx: str) -> str:
    return re.sub(r"\n\s*\n", "\n", re.sub(r"//.*", "", ptx))
