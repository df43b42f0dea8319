"""A graph as text that reads back, so that it can name a kernel in a saved program.

The text is JSON, written and read by the annotations of the IR's own classes: their names and
fields are the format. It comes from files, so reading builds only those classes, and runs nothing.
"""

import hashlib
import json
import re
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from fractions import Fraction
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from evt.ir import nodes
from evt.ir.dims import Dim
from evt.ir.dtypes import DType, as_dtype
from evt.ir.errors import ArgumentError, Error, PassError
from evt.ir.graph import Graph, walk
from evt.ir.nodes import Action, Node
from evt.ir.ops import Op, find_op
from evt.ir.reducers import REDUCERS, Reducer
from evt.ir.spec import Parameter
from evt.ir.variants import Variant
from evt.ir.verify import verify

VERSION = 1
MAX_CHARACTERS = 1 << 25

T = TypeVar("T")

# For messages only. Without them, the text is the same wherever the function's file lies.
_LEFT_OUT = ("location", "reason")
# Of the IR's strings, only users' names are escaped on their way into C++.
_WORD = re.compile(r"\w*|[=>]=|%", re.ASCII)
_SYMBOL = re.compile(r"[lmnk]|[a-z][a-z0-9_]*_size\d*_*", re.ASCII)
_MAX_POWER = 64


def to_text(value: object) -> str:
    """Of a graph, or of a dataclass that holds one. Equal graphs have equal texts."""
    body = _Writer().write(value, type(value))
    header = {"format": f"evt {type(value).__name__}", "version": VERSION, "sum": _checksum(body)}
    return json.dumps(header | body)


def from_text(text: str, cls: type[T] = Graph) -> T:  # type: ignore[assignment]
    """Reads what `to_text` wrote. An op from `evt.define_op` must be defined in this process."""
    kind = cls.__name__
    if len(text) > MAX_CHARACTERS:
        raise ArgumentError(f"the text of a {kind} has at most {MAX_CHARACTERS:,} characters")
    try:
        body = _of_type(json.loads(text), dict)
        _expect(body.pop("format") == f"evt {kind}", "it is of something else")
        if (version := _of_type(body.pop("version"), int)) != VERSION:
            raise ArgumentError(
                f"this text of a {kind} has format {version}, but this evt reads {VERSION}; "
                "upgrade evt"
            )
        _expect(body.pop("sum") == _checksum(body), "its checksum does not match")
        value: T = _Reader().read(body, cls)
    except (
        ArithmeticError,
        LookupError,
        PassError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = error.message if isinstance(error, Error) else error
        raise ArgumentError(f"the text of this {kind} is damaged ({cause!s:.200})") from None
    return value


def _checksum(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:16]


@cache
def _fields_of(cls: Any) -> dict[str, tuple[Any, Any]]:
    """Each one's type and default."""
    if is_dataclass(cls):
        defaults = {x.name: x.default for x in fields(cls) if x.init and x.name not in _LEFT_OUT}
    else:
        defaults = dict.fromkeys(cls._fields, MISSING)
    hints = get_type_hints(cls)
    return {name: (hints[name], default) for name, default in defaults.items()}


def _choices(hint: Any) -> tuple[Any, ...]:
    """The types that a value may have."""
    if hint in (Action, Variant):
        return tuple(x for x in hint.__subclasses__() if x.__module__ == hint.__module__)
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _item_types(hint: Any, count: int) -> tuple[Any, ...]:
    items = get_args(hint)
    return items[:1] * count if get_origin(hint) is frozenset or ... in items else items


class _Writer:
    def __init__(self) -> None:
        self._places: dict[Node, int] = {}

    def write(self, value: Any, hint: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case Op():
                return [value.name, value.cpp] if value.user_defined else value.name
            case DType() | Reducer() | Enum():
                return value.name
            case Dim():
                terms = [[x.numerator, x.denominator, dict(powers)] for powers, x in value.terms]
                return value.symbol or (terms if value.constant is None else value.constant)
            case Node():
                return self._places[value]
            case Graph():
                return {"nodes": self._nodes(value), **self._record(value)}
            case frozenset():
                return sorted(value)
            case _ if type(value) is tuple:
                return list(map(self.write, value, _item_types(_choices(hint)[0], len(value))))
        record = self._record(value)
        return record if type(value) is hint else [type(value).__name__, record]

    def _record(self, value: Any) -> dict[str, Any]:
        return {
            name: self.write(getattr(value, name), hint)
            for name, (hint, default) in _fields_of(value.__class__).items()
            if default is MISSING or getattr(value, name) != default
        }

    def _nodes(self, graph: Graph) -> list[Any]:
        """Each after those that it names."""
        written = []
        for outer in graph.nodes:
            action = outer.action
            inner = (*action.inputs, *action.outputs) if isinstance(action, nodes.Fused) else ()
            for node in (*walk(inner), outer):
                written.append(self._record(node))
                self._places[node] = len(written) - 1
        return written


class _Reader:
    def __init__(self) -> None:
        self._nodes: list[Node] = []

    def read(self, data: Any, hint: Any, is_prose: bool = False) -> Any:
        choices = _choices(hint)
        if type(data) in choices or (type(data) is int and float in choices):
            _expect(is_prose or type(data) is not str or _WORD.fullmatch(data), f"{data!r}")
            return data
        cls = get_origin(choices[0]) or choices[0]
        if cls in (tuple, frozenset):
            items = zip(_of_type(data, list), _item_types(choices[0], len(data)), strict=True)
            return cls(self.read(*item, is_prose) for item in items)
        if cls is Op:
            return _op(*data) if type(data) is list else _op(data, None)
        if cls is DType:
            return as_dtype(_of_type(data, str))
        if cls is Reducer or issubclass(cls, Enum):
            return (REDUCERS if cls is Reducer else cls.__members__)[data]
        if cls is Dim:
            return _dim(data)
        if cls is Node:
            _expect(_of_type(data, int) >= 0, "a node's place is negative")
            return self._nodes[data]
        if cls is Graph:
            for node in _of_type(_of_type(data, dict).pop("nodes"), list):
                self._nodes.append(self._record(node, Node))
            graph: Graph = self._record(data, Graph)
            verify(graph, graph.form)
            return graph
        if type(data) is list:
            name, data = data
            cls = {x.__name__: x for x in choices}[name]
        _expect(is_dataclass(cls) or issubclass(cls, tuple), f"{data!r} is no {cls.__name__}")
        return self._record(data, cls)

    def _record(self, data: Any, cls: Any) -> Any:
        is_prose = cls in (Node, Parameter) or not cls.__module__.startswith("evt.ir.")
        known, given = _fields_of(cls), _of_type(data, dict)
        return cls(**{name: self.read(x, known[name][0], is_prose) for name, x in given.items()})


def _op(name: str, cpp: str | None) -> Op:
    # Its C++ is compared, and never compiled: a file must not be able to bring code.
    op = find_op(_of_type(name, str), cpp)
    if op is None:
        raise ArgumentError(
            f"this graph uses the op `{name}`, which this process does not have; "
            "define it first, with the same name and `cpp` in evt.define_op"
        )
    return op


def _dim(data: Any) -> Dim:
    if type(data) in (int, str):
        dim = Dim.of(data)
    else:
        dim = Dim(
            (tuple(sorted(_of_type(powers, dict).items())), Fraction(above, _of_type(below, int)))
            for above, below, powers in _of_type(data, list)
        )
    for name, power in (factor for powers, _ in dim.terms for factor in powers):
        _expect(_SYMBOL.fullmatch(name) and abs(_of_type(power, int)) <= _MAX_POWER, f"{name!r}")
    return dim


def _of_type(data: Any, cls: type) -> Any:
    _expect(type(data) is cls, f"expected {cls.__name__}, got {type(data).__name__}")
    return data


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
