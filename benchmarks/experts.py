"""Times a whole expert layer, its router included: `python -m benchmarks.experts`.

Prints Markdown. The forward pass is replayed from CUDA graphs. Its floor is the time to read the
weights of the experts in use once, at the rate at which the card sums a large tensor.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import evt
from benchmarks.steps import compare_steps, peak_gib, print_header, print_row
from benchmarks.timing import compare

TOKENS = (1, 8, 64, 512, 4096, 16384)
_TRAINED_FROM = 4096


class Model(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int


MODELS = {"Qwen3-30B-A3B": Model(128, 8, 2048, 768), "Mixtral-8x7B": Model(8, 2, 4096, 14336)}


class Layer(NamedTuple):
    x: Any
    gate: Any
    w13: Any
    w2: Any
    bias: Any  # Of the router. It skews the routing.
    top: int


def make_layer(model: Model, tokens: int, skew: float, device: str) -> Layer:
    experts, top, hidden, inner = model

    def normal(*shape: int, scale: float) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(scale)

    gate, w13 = (normal(*x, hidden, scale=hidden**-0.5) for x in ((experts,), (experts, 2 * inner)))
    # An expert's odds fall as a power of its number.
    bias = -skew * torch.arange(1, experts + 1, device=device).log()
    w2 = normal(experts, hidden, inner, scale=inner**-0.5)
    return Layer(normal(tokens, hidden, scale=1), gate, w13, w2, bias, top)


def route(layer: Layer) -> tuple[Any, Any]:
    weights, ids = ((layer.x @ layer.gate.T).float() + layer.bias).softmax(-1).topk(layer.top)
    return weights / weights.sum(-1, keepdim=True), ids


def with_evt(layer: Layer) -> Any:
    weights, ids = evt.recipes.router(layer.x, layer.gate.T, layer.top, layer.bias)
    return evt.torch.moe(layer.x, layer.w13, layer.w2, ids, weights)


def with_grouped_mm(layer: Layer) -> Any:
    (weights, ids), x = route(layer), layer.x
    in_order, slots = ids.flatten().sort()
    numbers = torch.arange(len(layer.w2), device=x.device)
    ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[slots // layer.top], layer.w13.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * up, layer.w2.mT, ends)
    places = torch.empty_like(slots).scatter(0, slots, torch.arange(len(slots), device=x.device))
    return (y[places.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


def with_vllm(layer: Layer) -> Any:
    from vllm.model_executor.layers.fused_moe import fused_experts

    weights, ids = route(layer)
    return fused_experts(layer.x, layer.w13, layer.w2, weights, ids.int())


def bytes_in_a_microsecond() -> float:
    large = torch.zeros(1 << 28, device="cuda")
    return float(large.nbytes / compare({"sum": lambda _: large.sum()}, 1)["sum"])


def training_step(run: Callable[[Layer], Any], layer: Layer) -> Callable[[], Any]:
    learned = [each.detach().requires_grad_() for each in layer[:4]]
    own, d_y = Layer(*learned, *layer[4:]), torch.randn_like(layer.x)
    return lambda: torch.autograd.grad(run(own), learned, d_y)


def report(names: list[str], counts: list[int], peers: dict[str, Any]) -> None:
    rate, trained = bytes_in_a_microsecond(), []
    columns = (f"÷ {name}" for name in ("pipeline", *peers, "floor"))
    print_header("Model", "Tokens", "Routing", "evt, µs", *columns)
    cases = ((x, y, z) for x in names for y in counts for z in ("even", "skewed"))
    for name, tokens, routing in cases:
        if routing == "even":
            torch.compiler.reset()
        layer = make_layer(MODELS[name], tokens, float(routing == "skewed"), "cuda")
        runs = {"evt": with_evt, "pipeline": torch.compile(with_grouped_mm, dynamic=False)}
        calls = {x: partial(lambda f, x, _: f(x), y, layer) for x, y in (runs | peers).items()}
        own, *others = compare(calls, 1).values()
        used = len(route(layer)[1].unique()) * (layer.w13[0].nbytes + layer.w2[0].nbytes)
        print_row(name, tokens, routing, own, *(own / x for x in (*others, used / rate)))
        if tokens >= _TRAINED_FROM:
            steps = {x: training_step(run, layer) for x, run in runs.items()}
            ms, peer = compare_steps(steps).values()
            trained.append((name, tokens, routing, ms, ms / peer, *map(peak_gib, steps.values())))
    print()
    print_header("Training", "Tokens", "Routing", "evt, ms", "÷ pipeline", "GiB", "Pipeline's GiB")
    for row in trained:
        print_row(*row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    parser.add_argument("--vllm", action="store_true", help="also time vLLM's fused experts")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    report(options.only, options.tokens, {"vLLM": with_vllm} if options.vllm else {})
