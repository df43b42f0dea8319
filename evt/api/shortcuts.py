"""The fast way from a call on PyTorch's tensors to its launch.

A call takes the general way first. If its arguments were flat, what it prepared is then filed under
facts that cost a few attribute reads. Later calls with the same facts only fill in addresses.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import forward_ad

from evt.api.inputs import Inputs
from evt.api.memo import Memo
from evt.api.stages import Trace
from evt.frontend.call import flatten_out
from evt.frontend.tensors import Tensor
from evt.ir.dtypes import DType
from evt.ir.spec import VECTOR_BYTES
from evt.runtime.frameworks.torch import allocate_and_start, start
from evt.runtime.launch import Launch

if TYPE_CHECKING:
    from evt.api.launchable import Launchable, Prepared

_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_STATIC = frozenset((NoneType, str, DType, torch.dtype, FunctionType, BuiltinFunctionType))
_NUMBERS = (bool, int, float)


class _Shortcut(NamedTuple):
    trace: Trace
    launch: Launch
    constants: tuple[int, ...]  # The positions of the numbers that are fixed at trace time.
    defaults: list[Any]  # The operands that the call does not give.
    # Puts the call's operands and `defaults` in the launch's order. It leaves out the results if
    # any has to be allocated.
    arrange: Callable[[list[Any]], tuple[Any, ...]]


class Shortcuts:
    def __init__(self, owner: "Launchable") -> None:
        self._owner = owner
        self._known: Memo[Hashable, _Shortcut] = Memo(4096)

    def call(
        self, a: Any, b: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], out: Any
    ) -> Any:
        given = out if isinstance(out, tuple) else (out,)
        values = (a, b, *args, *kwargs.values(), *given)
        facts, operands = _describe(values)
        key = facts, type(out), len(args), *kwargs

        shortcut = self._known.get(key)
        if shortcut is not None and shortcut.constants:
            shortcut = self._known.get(_with_constants(key, values, shortcut))
        if shortcut is None or not self._owner._is_current(shortcut.trace):
            inputs = self._owner._inputs(a, b, args, kwargs)
            returned, prepared = self._owner._run(inputs, out)
            if facts is not None and prepared is not None:
                shortcut = self._find(prepared, inputs, values, len(args), tuple(kwargs), out)
                if shortcut is not None:
                    self._known.remember(key, shortcut)
                    self._known.remember(_with_constants(key, values, shortcut), shortcut)
            return returned

        trace, launch, _, defaults, arrange = shortcut
        arranged = arrange(operands + defaults)
        if not launch.allocates:
            start(launch, arranged, given)
            return out
        given = (None,) * len(launch.results) if out is None else given
        return trace.results.unflatten(allocate_and_start(launch, arranged, given, a))

    def _find(
        self,
        prepared: "Prepared",
        inputs: Inputs,
        values: Sequence[Any],
        positional: int,
        keywords: Sequence[str],
        out: Any,
    ) -> _Shortcut | None:
        """Which of a call's `values` became which input, if that is plain to see."""
        count = 2 + positional + len(keywords)
        if out is not None:
            leaves = flatten_out(out, prepared.trace.results)
            if [id(_raw(leaf)) for leaf in leaves] != list(map(id, values[count:])):
                return None

        # Bind again, with a float of its own in the place of each tensor and number.
        marks = [x if type(x) in _STATIC else float(i) for i, x in enumerate(values[:count])]
        by_keyword = dict(zip(keywords, marks[2 + positional :], strict=True))
        marked = self._owner._signature.bind(marks[2 : 2 + positional], by_keyword)
        by_path = dict(zip(marked.structure.paths, marked.leaves, strict=True))
        positions = {id(mark): position for position, mark in enumerate(marks)}

        order = [0, 1]
        defaults: list[Any] = []
        for path, leaf in zip(inputs.structure.paths, inputs.arguments, strict=True):
            if leaf is not None and id(by_path[path]) in positions:
                order.append(positions[id(by_path[path])])
            elif path.isidentifier() and not isinstance(leaf, Tensor):
                order.append(len(values) + len(defaults))
                defaults.append(0 if leaf is None else leaf)
            else:
                return None
        if not prepared.launch.allocates:
            order += range(count, len(values))
        unused = [position for position in range(count) if position not in order]
        constants = tuple(position for position in unused if type(values[position]) in _NUMBERS)
        return _Shortcut(prepared.trace, prepared.launch, constants, defaults, itemgetter(*order))


def _describe(values: Sequence[Any]) -> tuple[Hashable | None, list[Any]]:
    """The facts that decide a call's launch (None if it is not flat), and each value's operand."""
    facts: list[Any] = [forward_ad._current_level]
    operands = []
    is_recording = torch.is_grad_enabled()
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            try:
                address = value.data_ptr()
                layout = value.dtype, value.shape, value.stride(), address % VECTOR_BYTES
            except RuntimeError:  # It has no plain memory, and the general way says so.
                return None, []
            needs_gradient = is_recording and value.requires_grad
            facts.append((layout, value.get_device(), value.is_neg(), needs_gradient))
            operands.append(address)
            continue
        if kind is float or kind is bool:
            facts.append(kind)
        elif kind is int:
            facts.append((~value if value < 0 else value).bit_length() // 32)  # 0 in i32, 1 in i64.
        elif kind in _STATIC:
            facts.append(value)
        else:
            return None, []
        operands.append(value)
    return tuple(facts), operands


def _with_constants(key: Hashable, values: Sequence[Any], shortcut: _Shortcut) -> Hashable:
    # By `==`, 0.0 would equal -0.0.
    return (key, repr([values[i] for i in shortcut.constants])) if shortcut.constants else key


def _raw(leaf: object) -> object:
    return leaf.owner if isinstance(leaf, Tensor) else leaf
