"""How long evt takes to turn a function into C++, and to be imported. Needs no GPU and no nvcc.

Times are CPU times, and the best of several runs.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import evt

Function = Callable[..., Any]
SPECS = evt.spec("bf16[m,k]"), evt.spec("bf16[n,k].T"), evt.spec("bf16[n]")


def linear_gelu(acc: Any, bias: Any) -> Any:
    return evt.gelu(acc + bias, approximate="tanh")


def swiglu(acc: Any, bias: Any) -> Any:
    pre = acc + bias
    return evt.silu(pre[..., 0::2]) * pre[..., 1::2]


def rms_statistics(acc: Any, bias: Any) -> Any:
    hidden = acc + bias
    return hidden, evt.rsqrt((hidden * hidden).mean(-1) + 1e-6)


def chain(operations: int) -> Function:
    def function(acc: Any, bias: Any) -> Any:
        for _ in range(operations // 2):
            acc = evt.tanh(acc + bias)
        return acc

    return function


def diamonds(operations: int) -> Function:
    def function(acc: Any, bias: Any) -> Any:
        for _ in range(operations // 3):
            acc = evt.relu(acc) - evt.sigmoid(acc)
        return acc + bias

    return function


def named_values(operations: int) -> Function:
    lines = [f"x{i + 1} = x{i} - bias" for i in range(operations)]
    scope: dict[str, Function] = {}
    exec("\n    ".join(["def function(x0, bias):", *lines, f"return x{operations}"]), scope)
    return scope["function"]


def lowering_seconds(function: Function, runs: int) -> float:
    """Trace, passes, plan and rendering. A new `Epilogue` remembers nothing of the last one."""

    def once() -> float:
        start = time.process_time()
        _ = evt.epilogue(function).lower(*SPECS).source
        return time.process_time() - start

    return min(once() for _ in range(runs))


def import_seconds() -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = spent()
    subprocess.run([sys.executable, "-c", "import evt"], check=True)
    return spent() - start


def main() -> None:
    print(
        f"{'start Python and import evt':28}{min(import_seconds() for _ in range(3)) * 1e3:8.0f} ms"
    )
    for function in (linear_gelu, swiglu, rms_statistics):
        print(f"{function.__name__:28}{lowering_seconds(function, 20) * 1e3:8.1f} ms")
    for make in (chain, diamonds, named_values):
        for operations in (500, 5000):
            seconds = lowering_seconds(make(operations), 2)
            label = f"{make.__name__}, {operations} nodes"
            print(f"{label:28}{seconds * 1e3:8.0f} ms{seconds / operations * 1e6:8.0f} us a node")


if __name__ == "__main__":
    main()
