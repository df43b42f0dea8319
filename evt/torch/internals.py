"""All that evt uses of PyTorch's private names. Check this file for each new release of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from evt.frontend.watch.probes import WRITE_COUNTERS

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE

without_modes = _disable_current_modes
below_autograd = torch._C._AutoDispatchBelowAutograd
count_writes = torch._C._increment_version
# Of symbolic sizes: has the tracer guard or check that this holds.
assume = torch._check
WRITE_COUNTERS["torch"] = lambda tensor: tensor._version
# What Inductor's code is to call in place of an op, by the op's name there.
DIRECT_CALLS: dict[str, Callable[..., Any]] = {}


def current_stream(device: int) -> Any:
    # `torch.cuda.current_stream` would add several microseconds.
    return torch._C._cuda_getCurrentRawStream(device)


def grouped_mm(left: Any, right: Any, offsets: Any) -> Any:
    return torch._grouped_mm(left, right, offsets)


def is_plain() -> bool:
    """False inside a dual level, where any tensor may have a tangent, and any dispatch mode."""
    return forward_ad._current_level < 0 and not torch._C._len_torch_dispatch_stack()


def is_observed() -> bool:
    """Whether the profiler or a dispatch mode expects to see each op."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._autograd._profiler_enabled())


def is_traced() -> bool:
    """Whether tensors are fake, or `make_fx` or the like records a graph."""
    if torch._ops._get_dispatch_mode_pre_dispatch(_PROXY) is not None:
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(torch._C._get_dispatch_mode(key) is not None for key in (_PROXY, _FAKE))


def make_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Tells in one step whether distinct tensors are like these in all but address and values.

    That covers class, type, device, shape, strides, `requires_grad` and the dispatch keys, which
    show lazy negation, inference mode, autocast and `torch.jit.trace`.
    """
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def example_of(symbol: Any) -> Any:
    """Its value in the call that is being traced, or None if that depends on data."""
    return symbol.node.hint


# Dynamo takes a second to import, so only these do.


def load_comptime() -> Any:
    """`comptime(function)` has Dynamo call `function(context)` while it compiles that line."""
    from torch._dynamo.comptime import comptime

    return comptime


def constants_in(context: Any, name: str) -> list[Any]:
    """The items of a list in the frame that Dynamo compiles, which it will guard."""
    # `assume_constant_result` would do, but takes arbitrary objects only from PyTorch 2.13 on.
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return [item.realize().guard_as_python_constant() for item in variable.items]


def add_guard(holds: Callable[[], bool], why: str) -> None:
    """Have Dynamo compile the current frame again whenever `holds()` is false."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def check() -> bool:
        # Dynamo turns `__torch_function__` off for its guards, and a trace needs it.
        with torch._C._EnableTorchFunction():
            return holds()

    def evt_guard(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], [why], {"holds": check})

    install_guard(GlobalStateSource().make_guard(evt_guard))


def install_direct_calls() -> None:
    """From now on, the Python that Inductor writes goes by `DIRECT_CALLS`."""
    if torch.__version__ < "2.11":  # It has no such hook.
        return
    from torch._inductor.codegen import custom_extern_kernel_codegen as hooks
    from torch._inductor.virtualized import V

    def write(function: Callable[..., Any], node: Any, write_line: Callable[[str], None]) -> None:
        module, name = function.__module__, function.__name__
        V.graph.wrapper_code.add_import_once(f"from {module} import {name} as evt_{name}")
        write_line(f"{node.get_name()} = evt_{name}({', '.join(node.codegen_args())})")

    for op, function in DIRECT_CALLS.items():
        hooks.CUSTOM_EXTERN_KERNEL_CODEGEN[op] = hooks.CustomCodegen(partial(write, function))


# For the back end.


def factors_of(size: Any) -> tuple[int, list[str]]:
    """A size as a number, and the text of each other factor."""
    if isinstance(size, int):
        return size, []
    count, rest = size.node.expr.as_coeff_Mul()
    powers = {} if rest == 1 else rest.as_powers_dict()
    return int(count), sorted(str(x) for x, power in powers.items() for _ in range(power))


assert_on_device = torch._assert_async


def is_plain_fake(value: Any) -> bool:
    """Whether it stands for a dense tensor of no subclass, such as `DTensor`."""
    return type(value) is FakeTensor and value.layout is torch.strided


def origin_of(node: Any) -> str | None:
    """The name of the node of Dynamo's graph that a node of an ATen graph comes from."""
    return next((str(source.name) for source in node.meta.get("from_node", ())), None)


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def compile_with_inductor(
    module: Any,
    inputs: Sequence[Any],
    mode: str | None,
    options: Any,
    last_pass: Callable[[Any], None] | None = None,
    digest: bytes = b"",
) -> Any:
    """`last_pass` sees the forward and the backward graph. `digest` stands for it in caches."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    install_direct_calls()
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    key = "post_grad_custom_post_pass"
    given = inductor.config.get(key, config.post_grad_custom_post_pass)
    earlier = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)

    class Last(CustomGraphPass):  # type: ignore[misc]
        def __call__(self, graph: Any) -> None:
            for each in filter(None, (*earlier, last_pass)):
                each(graph)

        def uuid(self) -> Any:
            others = [getattr(each, "uuid", lambda: None)() for each in earlier]
            return None if None in others else repr([digest, allows_tf32(), *others])

    if last_pass is not None:
        inductor.config[key] = Last()
    return inductor(module, inputs)


def reset_cuda_graphs() -> None:
    torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def run_decomposed(call: Callable[[], Any], look_at: Callable[[Any, Any], None]) -> None:
    """Shows `look_at` each of Dynamo's graphs, and the same in Inductor's first ops."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    def backend(module: Any, inputs: Any) -> Any:
        def compiler(decomposed: Any, _: Any) -> Any:
            look_at(module.graph, decomposed.graph)
            return decomposed

        decompose = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
        return decompose(module, inputs)

    # Each call is a new back end, which would soon use up the model's recompilations.
    with torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16):
        torch.compile(call, backend=backend, dynamic=False)()
