"""Times a whole expert layer, its router included: `python -m benchmarks.experts`.

Prints Markdown. The forward pass is replayed from CUDA graphs. Its floor is the time to read the
weights of the experts in use once, at the rate at which the card sums a large tensor. An error
is the worst token's, relative to the pipeline: rounding makes a few percent, and more is a fault.
SonicMoE, DeepGEMM and vLLM are installed separately; `--peers` alone leaves all out.
"""

import argparse
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch

import evt
from benchmarks.expert_peers import PEERS, Layer, logits, route, with_grouped_mm
from benchmarks.steps import compare_steps, peak_gib, print_header, print_row, print_summary
from benchmarks.timing import compare

TOKENS = (1, 8, 64, 512, 4096, 16384)
_TRAINED_FROM = 4096
_TIE = 2**-4  # Rounding to bf16 can swap two logits that are closer than this.


class Model(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int


MODELS = {"Qwen3-30B-A3B": Model(128, 8, 2048, 768), "Mixtral-8x7B": Model(8, 2, 4096, 14336)}


def make_layer(model: Model, tokens: int, skew: float, device: str) -> Layer:
    experts, top, hidden, inner = model

    def normal(*shape: int, scale: float) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(scale)

    gate, w13 = (normal(*x, hidden, scale=hidden**-0.5) for x in ((experts,), (experts, 2 * inner)))
    # An expert's odds fall as a power of its number.
    bias = -skew * torch.arange(1, experts + 1, device=device).log()
    w2 = normal(experts, hidden, inner, scale=inner**-0.5)
    return Layer(normal(tokens, hidden, scale=1), gate, w13, w2, bias, top)


def with_evt(layer: Layer) -> Any:
    weights, ids = evt.recipes.router(layer.x, layer.gate.T, layer.top, layer.bias)
    return evt.torch.moe(layer.x, layer.w13, layer.w2, ids, weights)


def untied(layer: Layer) -> Any:
    """The tokens for which every contender must choose the same experts."""
    best = logits(layer).topk(layer.top + 1).values
    return best[:, -2] - best[:, -1] > _TIE


def errors(layer: Layer, calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    tokens = untied(layer)
    results = {name: call()[tokens].float() for name, call in calls.items()}
    expected = results.pop("pipeline")
    return {
        name: float(((x - expected).norm(dim=1) / expected.norm(dim=1)).max())
        for name, x in results.items()
    }


def bytes_in_a_microsecond() -> float:
    large = torch.zeros(1 << 28, device="cuda")
    return float(large.nbytes / compare({"sum": lambda _: large.sum()}, 1)["sum"])


def training_step(run: Callable[[Layer], Any], layer: Layer) -> Callable[[], Any]:
    learned = [each.detach().requires_grad_() for each in layer[:4]]
    own, d_y = Layer(*learned, *layer[4:]), torch.randn_like(layer.x)
    return lambda: torch.autograd.grad(run(own), learned, d_y)


def report(
    names: list[str], counts: list[int], peers: Collection[str], device: str = "cuda"
) -> None:
    rate, timed, trained = bytes_in_a_microsecond(), [], []
    columns = [f"÷ {name}" for name in ("pipeline", *peers, "floor")]
    columns += [f"{name}'s error" for name in ("evt", *peers)]
    print_header("Model", "Tokens", "Routing", "evt, µs", *columns)
    cases = ((x, y, z) for x in names for y in counts for z in ("even", "skewed"))
    for name, tokens, routing in cases:
        if routing == "even":
            torch.compiler.reset()
        layer = make_layer(MODELS[name], tokens, float(routing == "skewed"), device)
        while not untied(layer).any():
            layer.x.normal_()
        runs = {"evt": with_evt, "pipeline": torch.compile(with_grouped_mm, dynamic=False)}
        calls = {x: partial(run, layer) for x, run in runs.items()}
        calls |= {x: PEERS[x](layer) for x in peers}
        wrong = [f"{x:.1%}" for x in errors(layer, calls).values()]
        timed.append(compare({x: lambda _, call=call: call() for x, call in calls.items()}, 1))
        own, *others = timed[-1].values()
        used = len(route(layer)[1].unique()) * (layer.w13[0].nbytes + layer.w2[0].nbytes)
        print_row(name, tokens, routing, own, *(own / x for x in (*others, used / rate)), *wrong)
        if tokens >= _TRAINED_FROM:
            steps = {x: training_step(run, layer) for x, run in runs.items()}
            ms, peer = compare_steps(steps).values()
            trained.append((name, tokens, routing, ms, ms / peer, *map(peak_gib, steps.values())))
    print_summary("the pipeline", [x["evt"] / x["pipeline"] for x in timed])
    if peers:
        print_summary("the fastest other peer", [x["evt"] / min(map(x.get, peers)) for x in timed])
    if trained:
        print_header(
            "Training", "Tokens", "Routing", "evt, ms", "÷ pipeline", "GiB", "Pipeline's GiB"
        )
    for row in trained:
        print_row(*row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    report(options.only, options.tokens, options.peers)
