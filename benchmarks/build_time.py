"""Times the builds of SM90 kernels in an empty cache. It needs nvcc, and no GPU.

python -m benchmarks.build_time
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import evt
from evt.build.parallel import count_workers

# n and k of Llama-3-8B's products, with what follows each.
LAYER = {
    "QKV": (evt.recipes.linear, 6144, 4096),
    "attention's output": (evt.recipes.residual_rms, 4096, 4096),
    "gate and up": (evt.recipes.swiglu, 28672, 4096),
    "down": (evt.recipes.residual_rms, 4096, 14336),
    "bias + GELU": (evt.recipes.linear_gelu, 14336, 4096),
}


@contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EVT_CACHE_DIR"] = folder
        yield


def report(label: str, work: Callable[[], str]) -> None:
    start = time.perf_counter()
    result = work()
    print(f"| {label} | {result} | {time.perf_counter() - start:.1f} s |", flush=True)


def build_linear(activation: Callable[..., object], **config: object) -> str:
    """From tracing to a library that can be loaded."""
    epilogue = evt.epilogue(lambda acc, bias: activation(acc + bias), name="linear", config=config)
    kernel = epilogue.lower(*map(evt.spec, ("bf16[m,k]", "bf16[n,k].T", "bf16[n]")))
    kernel.build()
    return "×".join(map(str, kernel.config.tile[:2]))


def prebuild(name: str) -> str:
    recipe, n, k = LAYER[name]
    more = {evt.recipes.residual_rms: [f"bf16[m,{n}]"], evt.recipes.linear_gelu: [f"bf16[{n}]"]}
    specs = map(evt.spec, (f"bf16[m,{k}]", f"bf16[{n},{k}].T", *more.get(recipe, ())))
    # Under a name of its own, since the process remembers what it has built.
    return (
        f"{len(recipe.options(name=f'layer_{n}_{k}').prebuild(*specs, m=range(1, 8193)))} kernels"
    )


def main() -> None:
    print(f"{count_workers()} builds at a time\n\n| Build | Result | Elapsed |\n|---|---|--:|")
    with empty_cache():
        report("bias + GELU, cold", partial(build_linear, partial(evt.gelu, approximate="tanh")))
        report("edited to SiLU", partial(build_linear, evt.silu))
        report(
            "edited to ReLU, with another tile", partial(build_linear, evt.relu, tile=(64, 32, 128))
        )
    for name in LAYER:
        with empty_cache():
            report(f"{name}, m from 1 to 8,192", partial(prebuild, name))


if __name__ == "__main__":
    main()
