"""The fast way from a call on PyTorch's tensors to its launch.

A call takes the general way first. A *shortcut* is then written for it: a straight-line function
that checks that another call differs only in addresses and numbers, and launches with those. It
returns None for any other call.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from evt.api.inputs import Inputs
from evt.api.launchable import Fresh
from evt.api.stages import Trace
from evt.frontend.arguments.adapters import ADAPTERS
from evt.frontend.arguments.call import Signature
from evt.frontend.arguments.containers import CONTAINERS
from evt.frontend.arguments.operands import GroupedWeights
from evt.frontend.arguments.static import static_key
from evt.frontend.arguments.structure import Fixed, Structure, Tree
from evt.frontend.arguments.tensors import Tensor
from evt.ir.errors import ArgumentError
from evt.ir.spec import VECTOR_BYTES
from evt.runtime.frameworks.torch import allocator, make_check, start
from evt.runtime.launch import Launch
from evt.runtime.zeros import Zeros

# a, b, the positional arguments, the keywords, and `out`.
TorchCall = tuple[Any, Any, Sequence[Any], Mapping[str, Any], Any]
Shortcut = Callable[[Any, Any, Sequence[Any], Mapping[str, Any], Any], Any]


class _NoShortcutError(Exception):
    """The call has to take the general way each time."""


def make_shortcut(
    signature: Signature,
    call: TorchCall,
    inputs: Inputs,
    launch: Launch,
    trace: Trace,
    is_current: Callable[[], bool],
) -> Shortcut | None:
    """For calls like `call`, which gave `inputs` and has just run `launch`."""
    a, b, args, kwargs, out = call
    # Inside a dual level any tensor may have a tangent, and a dispatch mode may be a tracer.
    if forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack():
        return None
    if trace.watch.learned and torch.is_grad_enabled():
        return None
    writer = _Writer(signature.bind(args, kwargs).structure.fixed_paths)
    try:
        # First, since calls of the same sizes often differ in nothing else.
        writer.visit_out(out)
        writer.require(f"{writer.name(forward_ad)}._current_level < 0")
        writer.require(f"not {writer.name(torch._C._len_torch_dispatch_stack)}()")
        if torch.is_autocast_enabled(a.device.type):  # The tensors' check shows whether it is.
            dtype = partial(torch.get_autocast_dtype, a.device.type)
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
        writer.check_tensors()
        if trace.watch.learned:
            writer.require(f"not {writer.name(torch.is_grad_enabled)}()")
        writer.require(f"{writer.name(is_current)}()")
        writer.launch(inputs, launch, trace.results)
    except _NoShortcutError:
        return None
    return writer.finish()


class _Writer:
    """The source holds no text of the user's: every object comes in by a name such as `c0`."""

    def __init__(self, fixed_paths: Sequence[str]) -> None:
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

    def visit_out(self, out: Any) -> None:
        if isinstance(out, Fresh):
            self.require(f"type(out) is {self.name(Fresh)} and out[1] == {self.name(out.results)}")
            self._lines.append("out = out[0]")
            out = out.out
        self.visit("out", out, "out")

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
        elif path not in self._fixed_paths and (kind is GroupedWeights or CONTAINERS[kind]):
            self._visit_container(variable, value, path)
        else:
            self._require_constant(variable, value)

    def _visit_container(self, variable: str, value: Any, path: str) -> None:
        kind, container = type(value), CONTAINERS[type(value)]
        cls = self.name(kind)
        self.require(f"type({variable}) is {cls}")
        if container is None:
            children, paths = value, [f"{path}.{field}" for field in GroupedWeights._fields]
        else:
            # The class may be registered later.
            adapters, containers, own = map(self.name, (ADAPTERS, CONTAINERS, container))
            self.require(f"not {adapters}[{cls}] and {containers}[{cls}] is {own}")
            children, keys, metadata = container.open(value)
            paths = [container.path(path, key) for key in keys]
            if kind in (tuple, list) or children is value:
                self.require(f"len({variable}) == {len(value)}")
            elif kind is dict:
                self._require_keys(f"tuple({variable})", keys)
                variable = f"{variable}.values()"
            else:
                variable, names, extra = self.unpack(f"{own}.open({variable})", 3)
                self._require_keys(names, keys)
                self._require_constant(extra, metadata, may_copy=True)
        variables = self.unpack(variable, len(paths))
        for triple in zip(variables, children, paths, strict=True):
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

    def check_tensors(self) -> None:
        variables, tensors = zip(*self._tensors.values(), strict=True)
        self.require(f"{self.name(make_check(tensors))}({', '.join(variables)})")
        if any(tensor.requires_grad for tensor in tensors):
            self.require(f"not {self.name(torch.is_grad_enabled)}()")
        for variable, tensor in self._tensors.values():
            at, address = f"{variable}_at", tensor.data_ptr()
            self._lines.append(f"{at} = {variable}.data_ptr()")
            # A tensor whose storage was freed keeps its shape, and lies at 0.
            aligned = f"{at} and {at} % {VECTOR_BYTES} == {address % VECTOR_BYTES}"
            self.require(aligned if address else f"not {at}")

    def launch(self, inputs: Inputs, launch: Launch, structure: Structure) -> None:
        of_b = ("<b>",) if inputs.offsets is None else ("<b>.weights", "<b>.offsets")
        paths = "<a>", *of_b, *inputs.structure.paths
        operands = [self._operand(*pair) for pair in zip(paths, inputs.leaves, strict=True)]
        results = []
        for index, result in enumerate(launch.results):
            if result.is_given:
                variable, tensor = self._found.get(result.name, ("", None))
                operands.append(self._address(tensor))
                if result.zeros is Zeros.ALL:
                    self._lines.append(f"{variable}.zero_()")
            else:
                variable, device = f"r{index}", self._found["<a>"][1].device
                self._lines.append(f"{variable} = {self.name(allocator(result, device))}()")
                operands.append(f"{variable}.data_ptr()")
            results.append(variable)
        listed = f"({', '.join(operands)},), a, ({', '.join(results)},)"
        self._lines.append(f"{self.name(start)}({self.name(launch)}, {listed})")
        returned = self._build(structure.tree, results) if launch.allocates else "out"
        self._lines.append(f"return {returned}")

    def _operand(self, path: str, leaf: object) -> str:
        if leaf is None:
            return "0"
        variable, value = self._found.get(path, (None, None))
        if isinstance(leaf, Tensor):
            return self._address(value if value is leaf.owner else None)
        if variable is None and not path.isidentifier():  # Inside a default, where it may change.
            raise _NoShortcutError
        return variable or self.name(leaf)

    def _address(self, tensor: object) -> str:
        if id(tensor) not in self._tensors:
            raise _NoShortcutError
        return f"{self._tensors[id(tensor)][0]}_at"

    def _build(self, tree: Tree, leaves: Sequence[str]) -> str:
        """`Structure.unflatten`, spelled out."""
        if isinstance(tree, int):
            return leaves[tree]
        if isinstance(tree, Fixed):
            return self.name(tree.value)
        children = ", ".join(self._build(child, leaves) for child in tree.children)
        close, keys, extra = map(self.name, (tree.container.close, tree.keys, tree.metadata.value))
        return f"{close}([{children}], {keys}, {extra})"

    def finish(self) -> Shortcut:
        return _compile(len(self._objects), "\n  ".join(self._lines))(*self._objects)


@lru_cache(maxsize=256)
def _compile(count: int, body: str) -> Callable[..., Shortcut]:
    """Calls that differ only in their tensors' layouts share their code."""
    names = ", ".join(f"c{index}" for index in range(count))
    inner = f"def shortcut(a, b, args, kwargs, out):\n  {body}"
    source = f"def bind({names}):\n {inner}\n return shortcut"
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<evt shortcut>", "exec"), namespace)
    bind: Callable[..., Shortcut] = namespace["bind"]
    return bind


def _has_key(value: object, key: object, may_copy: bool) -> bool:
    try:
        return static_key(value, may_copy=may_copy) == key
    except ArgumentError:  # The general way says so, and knows the path.
        return False
