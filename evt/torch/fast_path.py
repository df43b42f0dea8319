"""The fast way from a call on PyTorch's tensors to its launch.

A call takes the general way first. A *shortcut* is then written for it: a straight-line function
that checks that another call differs only in addresses and numbers, and launches with those, or
hands them to autograd. It returns None for any other call.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import optree
import torch

from evt.call.executable import Executable
from evt.call.inputs import Inputs, owners_of
from evt.call.trace import Trace
from evt.frontend.arguments.adapters import ADAPTERS
from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.containers import CONTAINERS, METADATA, NAMESPACE
from evt.frontend.arguments.operands import leading_tensor
from evt.frontend.arguments.static import Fixed, static_key
from evt.frontend.arguments.tensors import Tensor
from evt.ir.errors import ArgumentError
from evt.ir.spec import VECTOR_BYTES
from evt.runtime.launch import Launch
from evt.torch.internals import is_plain, make_check
from evt.torch.launch import allocator, prepare, run, start

# a, b, the positional arguments, the keywords, and `out`.
TorchCall = tuple[Any, Any, Sequence[Any], Mapping[str, Any], Any]
Shortcut = Callable[[Any, Any, Sequence[Any], Mapping[str, Any], Any], Any]
# These two take the inputs of a graph, and give its results. A recorder's have a gradient.
_FlatShortcut = Callable[[Sequence[Any]], list[Any] | None]
Recorder = Callable[..., Sequence[Any]]

MAX_SHORTCUTS = 32  # For one pair of shapes. They are tried in turn, the newest first.


class _NoShortcutError(Exception):
    """The call has to take the general way each time."""


def execute(
    executable: Executable,
    values: Sequence[Any],
    out: Sequence[Any] = (),
    fresh: frozenset[int] = frozenset(),
) -> list[Any]:
    """Launch on a graph's inputs, as ops and backward passes do. With `out` it has no shortcut."""
    if out:
        return run(prepare(executable, values, out, fresh), values, out)
    key = getattr(values[0], "shape", None), getattr(values[1], "shape", None)
    known: tuple[_FlatShortcut, ...] = executable.shortcuts.get(key, ())
    for shortcut in known:
        if (results := shortcut(values)) is not None:
            return results
    out = [None] * len(executable.results)
    launch = prepare(executable, values, out)
    results = run(launch, values, out)
    if new := _make_flat_shortcut(values, launch):
        executable.shortcuts.remember(key, (new, *known)[:MAX_SHORTCUTS])
    return results


def _make_flat_shortcut(values: Sequence[Any], launch: Launch) -> _FlatShortcut | None:
    writer = _Writer(())
    variables = writer.unpack("values", len(values))
    try:
        for variable, value in zip(variables, values, strict=True):
            writer.visit(variable, value, variable)
        writer.check_tensors()
        results = writer.launch(list(zip(variables, values, strict=True)), launch)
    except _NoShortcutError:
        return None
    return writer.finish("values", f"[{', '.join(results)}]")


def make_shortcut(
    signature: Signature, call: TorchCall, inputs: Inputs, action: Launch | Recorder, trace: Trace
) -> Shortcut | None:
    """For calls like `call`, which gave `inputs` and has just run `action`."""
    a, b, args, kwargs, out = call
    if not is_plain() or (trace.learned and torch.is_grad_enabled()):
        return None
    writer = _Writer(trace.arguments.constants)
    try:
        # First, since calls of the same sizes often differ in nothing else.
        writer.visit("out", out, "out")
        writer.require(f"{writer.name(is_plain)}()")
        device = leading_tensor(a).device.type
        if torch.is_autocast_enabled(device):  # The tensors' check shows whether it is.
            dtype = partial(torch.get_autocast_dtype, device)
            writer.require(f"{writer.name(dtype)}() is {writer.name(dtype())}")
        keywords = f"tuple(kwargs) == {writer.name(tuple(kwargs))}" if kwargs else "not kwargs"
        writer.require(f"len(args) == {len(args)} and {keywords}")
        writer.visit("a", a, "<a>")
        writer.visit("b", b, "<b>")
        variables = writer.unpack("args", len(args))
        variables += writer.unpack("kwargs.values()", len(kwargs))
        paths = signature.paths(len(args), kwargs)
        for variable, value, path in zip(variables, (*args, *kwargs.values()), paths, strict=True):
            writer.visit(variable, value, path)
        writer.visit_captured(trace)
        writer.check_tensors()
        if trace.learned or writer.requires_grad():
            writer.require(f"{writer.name(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}")
        writer.require(f"{writer.name(trace.is_current)}()")
        values = writer.find(inputs)
        if isinstance(action, Launch):
            results = writer.launch(values, action)
        else:
            recorded = f"{writer.name(action)}({', '.join(variable for variable, _ in values)})"
            results = writer.unpack(recorded, len(trace.results.paths))
    except _NoShortcutError:
        return None
    if isinstance(action, Launch) and not action.allocates:
        returned = "out"
    elif trace.results.treespec.is_leaf():
        returned = results[0]
    else:
        returned = f"{writer.name(trace.results.unflatten)}(({', '.join(results)},))"
    return writer.finish("a, b, args, kwargs, out", returned)


class _Writer:
    """The source holds no text of the user's: every object comes in by a name such as `c0`."""

    def __init__(self, fixed_paths: Collection[str]) -> None:
        self._fixed_paths = fixed_paths
        self._lines: list[str] = []
        self._objects: list[object] = []
        self._found: dict[str, tuple[str, Any]] = {}  # By path: the variable, and its value now.
        self._tensors: dict[int, tuple[str, Any]] = {}  # The same, by id.
        self._count = 0

    def name(self, value: object) -> str:
        self._objects.append(value)
        return f"c{len(self._objects) - 1}"

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def unpack(self, expression: str, count: int) -> list[str]:
        variables = [f"v{self._count + index}" for index in range(count)]
        self._count += count
        if variables:
            self._lines.append(f"{', '.join(variables)}, = {expression}")
        return variables

    def visit(self, variable: str, value: Any, path: str) -> None:
        """Require `variable` to be like `value`, which is at `path` in the call."""
        kind = type(value)
        if path in self._found:  # Two keys of a dict can have one `repr`.
            raise _NoShortcutError
        self._found[path] = variable, value
        if value is None:
            self.require(f"{variable} is None")
        elif kind in (torch.Tensor, torch.nn.Parameter):
            first, _ = self._tensors.setdefault(id(value), (variable, value))
            if first != variable:
                self.require(f"{variable} is {first}")
        elif kind in (bool, int, float) and path not in self._fixed_paths:
            self.require(f"type({variable}) is {kind.__name__}")
            if kind is int:
                fits = "-2**31 <= {0} < 2**31"
                wide = f"not {fits} and -2**63 <= {{0}} < 2**63"
                self.require((fits if -(2**31) <= value < 2**31 else wide).format(variable))
        elif ADAPTERS[kind] and kind not in (bool, int, float):
            raise _NoShortcutError  # An adapter runs once for each call, and a shortcut may fail.
        elif path not in self._fixed_paths and CONTAINERS[kind]:
            self._visit_container(variable, value, path)
        else:
            self._require_constant(variable, value)

    def visit_captured(self, trace: Trace) -> None:
        if trace.captured:
            self.require(f"{self.name(trace)}.captured is {self.name(trace.captured)}")
        for place, tensor in enumerate(trace.captured):
            self.visit(self.name(tensor), tensor, f"<captured {place}>")

    def _visit_container(self, variable: str, value: Any, path: str) -> None:
        kind, container = type(value), CONTAINERS[type(value)]
        # The class may be registered later.
        cls, adapters, containers, own = map(self.name, (kind, ADAPTERS, CONTAINERS, container))
        self.require(f"type({variable}) is {cls}")
        self.require(f"not {adapters}[{cls}] and {containers}[{cls}] is {own}")
        children, metadata, paths = _open(value, path)
        assert container is not None
        is_plain_record = container.is_record and hasattr(value, "__dict__")
        if kind is list or (isinstance(value, tuple) and not container.open):
            self.require(f"len({variable}) == {len(value)}")
        elif kind is dict or (is_plain_record and tuple(vars(value)) == metadata[0]):
            (table,) = [variable] if kind is dict else self.unpack(f"{variable}.__dict__,", 1)
            self._require_keys(f"tuple({table})", tuple(value if kind is dict else vars(value)))
            variable = f"{table}.values()"
        else:
            variable, extra, _ = self.unpack(f"{self.name(_open)}({variable}, None)", 3)
            self._require_constant(extra, metadata, may_copy=True)
        for triple in zip(self.unpack(variable, len(paths)), children, paths, strict=True):
            self.visit(*triple)

    def _require_keys(self, expression: str, keys: Sequence[Any]) -> None:
        if all(type(key) is str for key in keys):
            self.require(f"{expression} == {self.name(keys)}")
        else:
            self._require_constant(expression, keys)

    def _require_constant(self, variable: str, value: Any, *, may_copy: bool = False) -> None:
        key: Any = static_key(value, may_copy=may_copy)
        has_key = f"{self.name(_has_key)}({variable}, {self.name(key)}, {may_copy})"
        # A key that is made of the value's parts may change while the value stays.
        is_own_key = key[-1] is value
        self.require(f"{variable} is {self.name(value)} or {has_key}" if is_own_key else has_key)

    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for _, tensor in self._tensors.values())

    def check_tensors(self) -> None:
        variables, tensors = zip(*self._tensors.values(), strict=True)
        self.require(f"{self.name(make_check(tensors))}({', '.join(variables)})")
        for variable, tensor in self._tensors.values():
            at, address = f"{variable}_at", tensor.data_ptr()
            self._lines.append(f"{at} = {variable}.data_ptr()")
            # A tensor whose storage was freed keeps its shape, and lies at 0.
            aligned = f"{at} and {at} % {VECTOR_BYTES} == {address % VECTOR_BYTES}"
            self.require(aligned if address else f"not {at}")

    def find(self, inputs: Inputs) -> list[tuple[str, Any]]:
        """The variable of each of the graph's inputs, and its value now."""
        return [
            *map(self._tensor, owners_of(inputs.operands.values())),
            *map(self._argument, inputs.structure.paths, inputs.arguments),
            *map(self._tensor, owners_of(leaf for _, leaf in inputs.captured)),
        ]

    def launch(self, values: Sequence[tuple[str, Any]], launch: Launch) -> list[str]:
        """Gives the variables of the results."""
        operands = [
            self._address(x) if isinstance(x, torch.Tensor) else "0" if x is None else variable
            for variable, x in values
        ]
        (like, first), results = values[0], []
        for index, result in enumerate(launch.results):
            if result.is_given:
                variable, tensor = self._found.get(result.name, ("", None))
                operands.append(self._address(tensor))
            else:
                variable, device = f"r{index}", first.device
                self._lines.append(f"{variable} = {self.name(allocator(result, device))}()")
                operands.append(f"{variable}.data_ptr()")
            results.append(variable)
        listed = f"({', '.join(operands)},), {like}, ({', '.join(results)},)"
        self._lines.append(f"{self.name(start)}({self.name(launch)}, {listed})")
        return results

    def _argument(self, path: str, leaf: object) -> tuple[str, Any]:
        if leaf is None:
            return "None", None
        variable, value = self._found.get(path, (None, None))
        if isinstance(leaf, Tensor):
            return self._tensor(value if value is leaf.owner else None)
        if variable is None and not path.isidentifier():  # Inside a default, where it may change.
            raise _NoShortcutError
        return variable or self.name(leaf), leaf

    def _tensor(self, tensor: object) -> tuple[str, Any]:
        if id(tensor) not in self._tensors:
            raise _NoShortcutError
        return self._tensors[id(tensor)]

    def _address(self, tensor: object) -> str:
        return f"{self._tensor(tensor)[0]}_at"

    def finish(self, parameters: str, returned: str) -> Callable[..., Any]:
        body = "\n  ".join((*self._lines, f"return {returned}"))
        return _compile(len(self._objects), parameters, body)(*self._objects)


def _open(value: Any, path: str | None) -> tuple[list[Any], Any, list[str]]:
    """A container's children, all else that it holds, and with a `path`, those of the children."""
    level: Any = optree.tree_flatten_one_level(value, none_is_leaf=True, namespace=NAMESPACE)
    values = [x.value if type(x) is Fixed else x for x in level.children]
    extra = values.pop() if level.entries[-1:] == (METADATA,) else None
    entries = level.entries[: len(values)] if path else ()
    paths = [level.path_entry_type(x, level.type, level.kind).codify(path) for x in entries]
    return values, [level.metadata, extra, len(values)], paths


@lru_cache(maxsize=256)
def _compile(count: int, parameters: str, body: str) -> Callable[..., Callable[..., Any]]:
    """Calls that differ only in their tensors' layouts share their code."""
    names = ", ".join(f"c{index}" for index in range(count))
    inner = f"def shortcut({parameters}):\n  {body}"
    source = f"def bind({names}):\n {inner}\n return shortcut"
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<evt shortcut>", "exec"), namespace)
    bind: Callable[..., Callable[..., Any]] = namespace["bind"]
    return bind


def _has_key(value: object, key: object, may_copy: bool) -> bool:
    try:
        return static_key(value, may_copy=may_copy) == key
    except ArgumentError:  # The general way says so, and knows the path.
        return False
