"""The little that splicing has to know about nvcc's PTX."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

REGISTER = re.compile(r"%[a-z]+\d+\b")
# An instruction's first operand, which may be a vector, or a value and a predicate.
_FIRST_OPERAND = re.compile(
    r"(?:^|(?<=[;{}:]))\s*(?:@\S+\s+)?[a-z][\w.:]*\s*(\{[^}]*\}|%[\w|%]+)", re.M
)
# Labels in inline assembly have other names, and no jump leaves it.
_LABEL_OR_JUMP = re.compile(r"(\$L__\w+):|(@\S+\s+)?\bbra(?:\.uni)?\s+(\$L__\w+);", re.M)


def writes(code: str) -> Iterator[tuple[int, str]]:
    """Each register that may be written, with the place in `code`."""
    for operand in _FIRST_OPERAND.finditer(code):
        for register in REGISTER.findall(operand[1]):
            yield operand.start(1), register


def jumps(code: str) -> list[tuple[int, int]]:
    """The stretch of `code` between each jump and its label, both included."""
    marks = list(_LABEL_OR_JUMP.finditer(code))
    labels = {mark[1]: mark for mark in marks if mark[1]}
    pairs = ((mark, labels[mark[3]]) for mark in marks if mark[3])
    return [(min(a.start(), b.start()), max(a.end(), b.end())) for a, b in pairs]


class Flow:
    """The control flow of one function. A place is an offset in its text."""

    def __init__(self, code: str, unseen_writes: Iterable[tuple[int, str]]) -> None:
        import networkx  # Slow to import.

        marks = list(_LABEL_OR_JUMP.finditer(code))
        self._starts = [mark.end() for mark in marks]  # Of every block but block 0.
        labelled = {mark[1]: block for block, mark in enumerate(marks, 1)}
        # An edge too many, as after `ret`, only makes the answers more careful.
        graph = networkx.DiGraph()
        graph.add_nodes_from(range(len(marks) + 1))
        for block, mark in enumerate(marks):
            if mark[3]:
                graph.add_edge(block, labelled[mark[3]])
            if mark[1] or mark[2]:
                graph.add_edge(block, block + 1)
        for jump in re.finditer(r"\bbrx\b", code):  # Through a table, to any label.
            graph.add_edges_from((self._block(jump.start()), x) for x in labelled.values())

        nearest = networkx.immediate_dominators(graph, 0)
        self._dominators: dict[int, set[int]] = defaultdict(set, {0: {0}})
        for _, block in networkx.bfs_edges(graph, 0):
            self._dominators[block] = self._dominators[nearest[block]] | {block}

        self._writes: dict[str, list[int]] = defaultdict(list)
        for place, register in (*writes(code), *unseen_writes):
            self._writes[register].append(place)

    def dominates(self, first: int, second: int) -> bool:
        """Whether `first` is on every path to `second`."""
        earlier, later = self._block(first), self._block(second)
        return first < second if earlier == later else earlier in self._dominators[later]

    def is_settled(self, register: str, place: int) -> bool:
        """Whether the register keeps its value from `place` to whatever `place` dominates.

        A write on the way would be dominated by `place` as well.
        """
        written = self._writes[register]
        return bool(written) and not any(self.dominates(place, write) for write in written)

    def _block(self, place: int) -> int:
        return bisect_right(self._starts, place)
