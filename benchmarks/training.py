"""Times direct calls, forward and backward, beside their peers: `python -m benchmarks.training`.

Prints Markdown. Wanted: no peer is faster, and the loss takes a third of torch.compile's memory.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import evt
from benchmarks.steps import Step, compare_steps, peak_gib, print_header, print_row
from benchmarks.workloads import Shape


class Case(NamedTuple):
    shape: Shape
    function: Callable[..., Any]  # Of the product, and of what `arguments` gives for m and n.
    arguments: Callable[[int, int], tuple[Any, ...]]


def bias_gelu(acc: Any, bias: Any) -> Any:
    return F.gelu(acc + bias, approximate="tanh")


def swiglu(acc: Any) -> Any:
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


def cross_entropy(acc: Any, labels: Any) -> Any:
    return F.cross_entropy(acc.float(), labels)


def parameter(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * scale).bfloat16().requires_grad_()


CASES = {
    "bias_gelu": Case((16384, 3072, 768), bias_gelu, lambda m, n: (parameter(n),)),
    "swiglu": Case((8192, 16384, 2048), swiglu, lambda m, n: ()),
    "cross_entropy": Case(
        (8192, 128256, 2048), cross_entropy, lambda m, n: (torch.randint(n, (m,)),)
    ),
}


def liger(x: Any, w: Any, labels: Any) -> Any:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(w, x, labels)


def cut_cross_entropy(x: Any, w: Any, labels: Any) -> Any:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(x, w, labels)


LOSS_PEERS = {"Liger": liger, "Cut Cross-Entropy": cut_cross_entropy}


def steps_of(case: Case, device: str) -> dict[str, Step]:
    (m, n, k), fused = case.shape, evt.epilogue(case.function)
    with torch.device(device):
        values = parameter(m, k), parameter(n, k, scale=k**-0.5), *case.arguments(m, n)

    def plain(x: Any, w: Any, *rest: Any) -> Any:
        return case.function(x @ w.T, *rest)

    functions = {
        "torch.compile": torch.compile(plain),
        "evt": lambda x, w, *rest: fused(x, w.T, *rest),
        "evt, recompute": lambda x, w, *rest: fused.options(recompute=True)(x, w.T, *rest),
        'backend="evt"': torch.compile(plain, backend="evt"),
        **(LOSS_PEERS if case.function is cross_entropy else {}),
    }
    wanted, like = [x for x in values if x.requires_grad], plain(*values).detach()
    cotangent = torch.randn_like(like) if like.ndim else None
    return {
        name: lambda run=run: torch.autograd.grad(run(*values), wanted, cotangent)
        for name, run in functions.items()
    }


def report(names: list[str], device: str = "cuda") -> None:
    print_header("Case", "Contender", "ms", "÷ torch.compile", "Peak, GiB")
    for name in names:
        torch.compiler.reset()
        steps = steps_of(CASES[name], device)
        label, times = f"{name}, {'×'.join(map(str, CASES[name].shape))}", compare_steps(steps)
        for contender, ms in times.items():
            print_row(label, contender, ms, ms / times["torch.compile"], peak_gib(steps[contender]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--no-peers", action="store_true", help="without Liger and Cut Cross-Entropy"
    )
    options = parser.parse_args()
    if options.no_peers:
        LOSS_PEERS.clear()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    report(options.only)
