"""Times contenders against each other in one run."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

# Inputs rotate among enough copies to fill this, so that no contender is timed on a warm L2.
ROTATED_BYTES = 128 << 20
MAX_COPIES = 16
_GRAPH_SECONDS = 0.004


def copies_needed(tensors: Sequence[torch.Tensor]) -> int:
    return min(-(-ROTATED_BYTES // sum(tensor.nbytes for tensor in tensors)), MAX_COPIES)


def compare(
    contenders: Mapping[str, Callable[[int], object]], copies: int, rounds: int = 15
) -> dict[str, float]:
    """Each one's median microseconds for a call. A contender is called with a copy's number.

    Calls are replayed from CUDA graphs, so host time does not count, and the contenders take
    turns, so all of them see the same clocks.
    """
    first = next(iter(contenders.values()))
    estimate = _replay(_capture(first, copies, copies)) / copies
    calls = max(min(round(_GRAPH_SECONDS / estimate / copies), 100 // copies), 1) * copies
    graphs = {name: _capture(call, copies, calls) for name, call in contenders.items()}
    names = list(graphs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        order = order_of(names, turn)
        # On an idle card, the first to be timed would also wait for the host to launch its graph.
        graphs[order[-1]].replay()
        marks = [_mark()]
        for name in order:
            graphs[name].replay()
            marks.append(_mark())
        marks[-1].synchronize()
        for name, start, end in zip(order, marks, marks[1:], strict=False):
            times[name].append(start.elapsed_time(end) * 1000 / calls)
    return {name: statistics.median(samples) for name, samples in times.items()}


def order_of(names: list[str], turn: int) -> list[str]:
    """A power-hungry contender slows the next one, so neither the first nor the neighbours stay."""
    first = turn // 2 % len(names)
    order = names[first:] + names[:first]
    return order if turn % 2 else order[::-1]


def _capture(call: Callable[[int], object], copies: int, calls: int) -> torch.cuda.CUDAGraph:
    call(0)  # Builds, loads and allocates what a graph cannot.
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(0)
        graph.capture_begin()
        for index in range(calls):
            call(index % copies)
        graph.capture_end()
    torch.cuda.synchronize()
    graph.replay()
    return graph


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start = _mark()
    graph.replay()
    end = _mark()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
