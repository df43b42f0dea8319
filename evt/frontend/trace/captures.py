"""Makes arguments of the tensors that a function closes over, or reads from `self`.

A tensor is captured when it meets a traced value. Until then PyTorch computes with it as usual, as
in `1 + self.weight.float()`. Those steps are noted, and traced once their result is needed, so
that the kernel reads the weight itself and a gradient reaches it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import optree

from evt.frontend.arguments.adapters import adapt, loaded_type
from evt.frontend.arguments.tensors import Tensor
from evt.frontend.trace.builder import current
from evt.frontend.trace.source_lines import find_name
from evt.frontend.trace.symbols import Operand, Symbols
from evt.frontend.trace.value import Value
from evt.ir.dims import as_shape
from evt.ir.errors import Error, TraceError
from evt.ir.nodes import Argument
from evt.ir.spec import Parameter, Spec

# These tell nothing of a tensor's values.
_DESCRIPTIONS = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "is_cuda"}
)
# The only ways in which evt's own operations read a value.
_READS = frozenset({"item", "tolist", "__index__", "__int__", "__float__", "__bool__"})
_RENAMED = {"data": "detach", "__rdiv__": "__rtruediv__"}


class _Step(NamedTuple):
    """How PyTorch made a tensor."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: int | None  # Among several results.
    tensor: Any  # Kept, and with it its id.

    @property
    def sources(self) -> list[Any]:
        return _tensors_in((self.args, self.kwargs))


class Captures:
    def __init__(self, symbols: Symbols, first_position: int) -> None:
        self.parameters: list[Parameter] = []
        self.tensors: list[Any] = []
        # Whether one of them is the outcome of steps that only running the function repeats.
        self.is_volatile = False
        self.is_paused = False
        self._symbols, self._first_position = symbols, first_position
        self._values: dict[int, tuple[Any, Value]] = {}
        self._steps: dict[int, _Step] = {}
        self._read: dict[int, Any] = {}
        self._has_written = False

    @property
    def unread(self) -> set[int]:
        """The ids of PyTorch's tensors whose values nothing but the kernel looks at."""
        return {id(x) for x in _tensors_in(self.tensors)} - self._read.keys()

    def following(self) -> AbstractContextManager[Any]:
        return _mode_class()(self) if "torch" in sys.modules else nullcontext()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def value_of(self, tensor: Any) -> Value:
        pending = [tensor]
        with self.paused():
            while pending:  # The sources of a step go first.
                step = self._steps.get(id(last := pending[-1]))
                missing = [x for x in (step.sources if step else ()) if id(x) not in self._values]
                if id(last) in self._values:
                    pending.pop()
                elif missing:
                    pending += missing
                else:
                    self._values[id(last)] = last, self._traced(last, step)
        value = self._values[id(tensor)][1]
        return Value(value.node, view_of=value)

    def _traced(self, tensor: Any, step: _Step | None) -> Value:
        if step is not None and step.sources:
            with suppress(Error):
                return self._replay(step)
            self.is_volatile = True
        self.is_volatile |= self._has_written
        name = find_name(tensor) or "tensor"
        leaf = adapt(tensor, name)
        if not isinstance(leaf, Tensor):
            raise TraceError(f"`{name}` has no data, so the function cannot read it; pass it")
        example = Parameter(name, Spec.dense(leaf.dtype, as_shape(map(int, leaf.shape))))
        parameter = self._symbols.argument(Operand(example, is_example=True))
        action = Argument(self._first_position + len(self.tensors))
        self.parameters.append(parameter)
        self.tensors.append(tensor)
        builder = current()
        node = builder.add(action, (), leaf.dtype, parameter.spec.shape, name)
        builder.fresh.discard(node)
        return Value(node)

    def _replay(self, step: _Step) -> Value:
        def traced(x: Any) -> Any:
            return self.value_of(x) if _tensors_in(x) else x

        given: Any = step.args, step.kwargs
        args, kwargs = optree.tree_map(traced, given)
        name = _name_of(step.function)
        if step.function.__name__ == "__get__" or name.startswith("__"):
            found: Any = getattr(args[0], _RENAMED.get(name, name), None)
            result = found(*args[1:], **kwargs) if callable(found) else found
        else:
            result = current().library.call_torch(step.function, args, kwargs)
        result = result if step.place is None else result[step.place]
        if not isinstance(result, Value):
            raise TraceError(f"evt cannot trace `{name}`")
        return result

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """One of PyTorch's functions, on real tensors."""
        name = _name_of(function)
        if self.is_paused or (current().is_busy and name not in _READS):
            return function(*args, **kwargs)
        if name == "__getitem__" and _has_traced_bound(args[1]) and _is_on_device(args[0]):
            return current().library.call_method(name, *args)  # PyTorch would fix that size.
        if _writes(name, kwargs):
            self._note_write()
        sources = _tensors_in((args, kwargs))
        result = function(*args, **kwargs)
        made = _tensors_in(result)
        if not made and (name not in _DESCRIPTIONS or any(id(x) in self._steps for x in sources)):
            self._note_read(sources)
        for place, tensor in enumerate(made):
            if not any(tensor is source for source in sources):
                step = _Step(function, args, kwargs, None if tensor is result else place, tensor)
                self._steps[id(tensor)] = step
        return result

    def _note_read(self, tensors: list[Any]) -> None:
        while tensors:
            if id(tensor := tensors.pop()) not in self._read:
                self._read[id(tensor)] = tensor
                tensors += self._steps[id(tensor)].sources if id(tensor) in self._steps else ()

    def _note_write(self) -> None:
        """It may reach any tensor, through a view. So no step that went before can be repeated."""
        if self.tensors:
            raise TraceError(
                "this writes to a real tensor after the function has used one, but the kernel "
                "reads them only once the function has ended; do it before, or outside"
            )
        self._note_read([step.tensor for step in self._steps.values()])
        self._steps.clear()
        self._has_written = True


def _tensors_in(value: Any) -> list[Any]:
    tensor = loaded_type("torch.Tensor") or ()
    return [x for x in optree.tree_leaves(value) if isinstance(x, tensor)]


def _name_of(function: Any) -> str:
    """That of an attribute, for the functions that get and set it."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _writes(name: str, kwargs: Mapping[str, Any]) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_assignment = name in ("__set__", "__setitem__", "__iand__", "__ior__", "__ixor__")
    return is_in_place or is_assignment or bool(kwargs.get("inplace")) or "out" in kwargs


def _has_traced_bound(key: Any) -> bool:
    slices = (x for x in (key if isinstance(key, tuple) else [key]) if isinstance(x, slice))
    return any(isinstance(end, Value) for x in slices for end in (x.start, x.stop))


def _is_on_device(tensor: Any) -> bool:
    """One on the host may be a table of constants, whose slices the function goes on to read."""
    return getattr(adapt(tensor, "the tensor"), "device", None) is not None


@cache
def _mode_class() -> Callable[[Captures], AbstractContextManager[Any]]:
    import torch

    class Following(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, captures: Captures) -> None:
            self.captures = captures

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not any(issubclass(cls, Value) for cls in types):
                return self.captures.call(function, args, kwargs or {})
            with self:  # PyTorch has left the mode for this call, but it has reads to see.
                return Value.__torch_function__(function, types, args, kwargs)

    return Following
