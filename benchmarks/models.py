"""Times Hugging Face models under `backend="evt"` and Inductor: `python -m benchmarks.models`.

Prints Markdown. The models are unchanged, in bf16, with random weights and a few layers. Wanted: a
mean speed-up of 1.12 for inference and of 1.10 for training, none below 0.99, and a first call that
takes at most 30 s more than Inductor's.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks import steps
from benchmarks.steps import Step, compare_steps, print_header, print_row, seconds

# While it is compiled, a model makes a mask even with no padding, which slows its attention.
# For an attention function under a name of its own it makes none.
UNMASKED = "unmasked"
transformers.AttentionInterface.register(UNMASKED, sdpa_attention_forward)
FUSED_ATTENTION = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
]


class Model(NamedTuple):
    kind: str  # A class of `transformers`.
    config: dict[str, Any]
    batch: int
    length: int | None  # None for images.
    decodes: bool = False


LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
MODELS = {
    "gpt2": Model("GPT2LMHeadModel", {}, 16, 1024, decodes=True),
    "bert": Model("BertForSequenceClassification", {}, 32, 512),
    "vit": Model("ViTForImageClassification", {"num_labels": 1000}, 126, None),
    "llama": Model("LlamaForCausalLM", LLAMA_3_2_1B, 4, 2048, decodes=True),
}
DECODED_TOKENS = 1, 8, 64
# max-autotune replays CUDA graphs, which hides the host's share. So evt is timed with them too.
CONTENDERS = {
    "evt": {"backend": "evt"},
    "evt, graphs": {"backend": "evt", "mode": "reduce-overhead"},
    "default": {},
    "max-autotune": {"mode": "max-autotune"},
}
UNDER_GRAPHS = {
    "evt": CONTENDERS["evt, graphs"],
    "default": {"mode": "reduce-overhead"},
    "max-autotune": CONTENDERS["max-autotune"],
}


class Setup(NamedTuple):
    model: Model
    layers: int
    device: str

    def build(self, attention: str) -> Any:
        kind = getattr(transformers, self.model.kind)
        config = kind.config_class(
            **self.model.config, num_hidden_layers=self.layers, attn_implementation=attention
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            return kind(config).bfloat16()

    def integers(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, device=self.device)

    def inputs(self, config: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """And their labels."""
        _, _, batch, length, decodes = self.model
        if length is None:
            x = torch.randn(batch, 3, config.image_size, config.image_size, device=self.device)
            return x.bfloat16(), self.integers(config.num_labels, batch)
        x = self.integers(config.vocab_size, batch, length)
        return x, x if decodes else self.integers(config.num_labels, batch)


def inference(setup: Setup, **how: Any) -> Step:
    """Of a language model, the prefill: only the last token's logits."""
    model = setup.build(UNMASKED).eval()
    options = {"use_cache": False, "logits_to_keep": 1} if setup.model.decodes else {}
    run, (x, _) = torch.compile(model, **how), setup.inputs(model.config)
    return torch.no_grad()(lambda: run(x, **options))


def training(setup: Setup, **how: Any) -> Step:
    """The loss and its gradients, with no optimiser."""
    model = setup.build(UNMASKED).train()
    model.config.use_cache = False
    if setup.model.decodes:
        model.loss_type = "ForCausalLM"  # Else GPT-2 logs a warning, which breaks the graph.
    run = torch.compile(lambda x, labels: model(x, labels=labels).loss, **how)
    inputs = setup.inputs(model.config)

    def step() -> None:
        run(*inputs).backward()
        model.zero_grad()

    return step


def decoding(tokens: int, setup: Setup, **how: Any) -> Step:
    """One token of each of that many sequences."""
    model = setup.build("sdpa").eval()
    x, calls = setup.integers(model.config.vocab_size, tokens, 1), steps.ROUNDS * steps.CALLS
    cache = transformers.StaticCache(model.config, -(-(calls + steps.WARM_CALLS + 2) // 256) * 256)

    @torch.no_grad()
    def step(run: Any) -> Any:
        return run(x, past_key_values=cache, use_cache=True)

    step(model)  # It allocates the cache.
    return partial(step, torch.compile(model, **how))


def own_names(contenders: dict[str, Any]) -> list[str]:
    return [name for name in contenders if name.startswith("evt")]


def print_columns(title: str, contenders: dict[str, Any]) -> None:
    print_header(f"{title}, ms", *contenders, *(f"Speed-up of {x}" for x in own_names(contenders)))


def time_row(label: str, make: Callable[..., Step], contenders: dict[str, Any]) -> list[float]:
    """Gives evt's speed-ups over the better of Inductor's modes."""
    torch.compiler.reset()
    with sdpa_kernel(FUSED_ATTENTION):
        times = compare_steps({name: make(**how) for name, how in contenders.items()})
    own = own_names(contenders)
    best = min(ms for name, ms in times.items() if name not in own)
    speed_ups = [best / times[name] for name in own]
    print_row(label, *(f"{ms:.3f}" for ms in times.values()), *speed_ups)
    return speed_ups


def first_call(task: Callable[..., Step], setup: Setup, how: dict[str, Any]) -> float:
    """Its seconds, if nothing has been compiled in this process."""
    with tempfile.TemporaryDirectory() as folder, sdpa_kernel(FUSED_ATTENTION):
        for tool in ("EVT", "TORCHINDUCTOR", "TRITON"):
            os.environ[f"{tool}_CACHE_DIR"] = f"{folder}/{tool}"
        return seconds(task(setup, **how))


def report_cold(setups: dict[str, Setup]) -> None:
    print_header(f"First call on {os.cpu_count()} cores, s", "evt", "default", "Extra")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, setup in setups.items():
            for task in (inference, training):
                ways = CONTENDERS["evt"], CONTENDERS["default"]
                own, other = pool.map(partial(first_call, task, setup), ways)
                print_row(f"{name}, {task.__name__}", own, other, own - other)


def report(setups: dict[str, Setup], tasks: Sequence[str]) -> None:
    for task in (x for x in (inference, training) if x.__name__ in tasks):
        print_columns(task.__name__.capitalize(), CONTENDERS)
        rows = [time_row(name, partial(task, x), CONTENDERS) for name, x in setups.items()]
        means = map(statistics.geometric_mean, zip(*rows, strict=True))
        print_row("Geometric mean", *[""] * len(CONTENDERS), *means)
    if "decoding" in tasks:
        print_columns("Decoding under CUDA graphs", UNDER_GRAPHS)
        for name, setup in setups.items():
            for tokens in DECODED_TOKENS if setup.model.decodes else ():
                time_row(f"{name}, {tokens}", partial(decoding, tokens, setup), UNDER_GRAPHS)
    if "cold" in tasks:
        report_cold(setups)


def main() -> None:
    tasks = ["inference", "training", "decoding", "cold"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, {options.layers} layers")
    report({x: Setup(MODELS[x], options.layers, "cuda") for x in options.models}, options.tasks)


if __name__ == "__main__":
    main()
