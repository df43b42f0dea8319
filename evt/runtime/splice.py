"""Puts the PTX of pointwise math into the holes of a skeleton's PTX. See templates/hole.j2.

ptxas does not merge repeated divisions, roots or branches, as a whole compile does. So where a
part of the math reads only a row's or a column's values, later holes take it from an earlier one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from evt.runtime import ptx

_HOLE = re.compile(r"// evt hole (\w+) (.*)")
_FUNCTION_START = re.compile(r"^(?=\.(?:visible|weak|entry|func)\b)", re.M)
_ENTRY = re.compile(
    r"^\.visible \.entry evt_fill_(\w+)\(\s*\)\s*\{$(.*?)^\}\s*(?=^\.vis|\Z)", re.M | re.S
)
_DECLARATION = re.compile(r"\.reg\s+\.(\w+)\s+%([a-z]+)<\d+>;")
_END = re.compile(r"(?<= )<(\d+)>")
# State other than registers, and directives that we do not know.
_FOREIGN = re.compile(
    r"\b(call|ld|ldu|st|atom|red|cvta|exit|trap|brx)[\s.]|\.cc\b"
    r"|(?<![\w.])\.(?!reg\b|pragma\b|[bfsu]\d|pred\b)\w+"
)


class CannotSplice(Exception):
    """The kernel needs a whole compile. The message says why."""


class Step(NamedTuple):
    """Code that runs exactly once in each hole: an instruction, or a whole branch or loop."""

    code: str
    inputs: tuple[int, ...]  # The hole's registers on which it depends.
    results: tuple[str, ...]  # What another hole may take in its place, if anything.


class Filling(NamedTuple):
    """In its code, `<i>` stands for the hole's i-th register."""

    declarations: str
    types: Mapping[str, str]  # Of its registers, by their prefix.
    steps: tuple[Step, ...]
    outputs: int  # The hole's first registers are these.


def read_fillings(math: str) -> dict[str, Filling]:
    """By the name of its hole."""
    math = re.sub(r"//.*", "", math.replace("// evt end ", ""))
    if not re.fullmatch(r"(\s*\.(version|target|address_size) .*)*\s*", _ENTRY.sub("", math)):
        raise CannotSplice("the math has functions or tables of its own")
    return {name: _read_filling(body) for name, body in _ENTRY.findall(math)}


def splice(skeleton: str, fillings: Mapping[str, Filling]) -> str:
    if missing := {name for name, _ in _HOLE.findall(skeleton)} - fillings.keys():
        raise CannotSplice(f"the PTX of {min(missing)} was not found")
    return "".join(_fill_function(code, fillings) for code in _FUNCTION_START.split(skeleton))


def _fill_function(code: str, fillings: Mapping[str, Filling]) -> str:
    if not _HOLE.search(code):
        return code
    outputs = (
        (hole.end(), register)
        for hole in _HOLE.finditer(code)
        for register in hole[2].split()[: fillings[hole[1]].outputs]
    )
    flow = ptx.Flow(code, outputs)
    # The places of the holes that compute a step, by the step and its inputs.
    computed: dict[tuple[str, int, tuple[str, ...]], list[int]] = defaultdict(list)

    def fill(hole: re.Match[str]) -> str:
        name, registers, here = hole[1], hole[2].split(), hole.start()
        filling = fillings[name]
        settled = {i for i, register in enumerate(registers) if flow.is_settled(register, here)}
        lines = [_rename(filling.declarations, filling, here)]
        for number, step in enumerate(filling.steps):
            if step.results and settled.issuperset(step.inputs):
                places = computed[name, number, tuple(registers[i] for i in step.inputs)]
                there = next((place for place in places if flow.dominates(place, here)), None)
                if there is not None:
                    lines += (_copy(result, filling, there, here) for result in step.results)
                    continue
                places.append(here)
            lines.append(_rename(step.code, filling, here))
        return _END.sub(lambda end: registers[int(end[1])], "\n".join(lines))

    return _HOLE.sub(fill, code)


def _rename(code: str, filling: Filling, place: int) -> str:
    """Give registers and labels names that only the hole at `place` has."""
    own = re.sub(rf"%(?=({'|'.join(filling.types)})[\d<])", f"%evt{place}_", code)
    return own.replace("$L__", f"$evt{place}_")


def _copy(register: str, filling: Filling, source: int, target: int) -> str:
    kind = filling.types[register.strip("%0123456789")]
    return f"mov.{kind} %evt{target}_{register[1:]}, %evt{source}_{register[1:]};"


def _read_filling(body: str) -> Filling:
    if foreign := _FOREIGN.search(body):
        raise CannotSplice(f"the math needs more than registers: it has `{foreign[0].strip()}`")
    declarations = list(_DECLARATION.finditer(body))
    code = _DECLARATION.sub("", body).rstrip().removesuffix("ret;")
    if re.search(r"\bret;", code):
        code = re.sub(r"\bret;", "bra $L__end;", code) + "\n$L__end:\n"
    types = {declaration[2]: declaration[1] for declaration in declarations}

    pieces = list(_pieces(code))
    written = [sorted({register for _, register in ptx.writes(piece)}) for piece in pieces]
    last_write = {register: i for i, registers in enumerate(written) for register in registers}
    depends: dict[str, set[int]] = defaultdict(set)
    steps = []
    for i, (piece, results) in enumerate(zip(pieces, written, strict=True)):
        ends = set(map(int, _END.findall(piece)))
        inputs = ends.union(*(depends[register] for register in ptx.REGISTER.findall(piece)))
        depends.update(dict.fromkeys(results, inputs))
        # Other holes read the results after this one has ended.
        lasts = all(last_write[x] == i and x.strip("%0123456789") in types for x in results)
        is_shared = inputs and lasts and not ends
        steps.append(Step(piece, tuple(sorted(inputs)), tuple(results) if is_shared else ()))
    outputs = len(set(re.findall(r" <(\d+)>,", code)))
    return Filling("\n".join(x[0] for x in declarations), types, tuple(steps), outputs)


def _pieces(code: str) -> Iterator[str]:
    """Cut at the ends of those lines that no jump passes, and no braces enclose."""
    jumps, start = ptx.jumps(code), 0
    for line in re.finditer(r"[;:}][ \t]*$", code, re.M):
        piece = code[start : line.end()]
        is_passed = any(first < line.end() < last for first, last in jumps)
        if not is_passed and piece.count("{") == piece.count("}"):
            yield piece.strip()
            start = line.end()
    if rest := code[start:].strip():
        yield rest
