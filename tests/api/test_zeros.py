"""What a result holds where no row of a grouped product writes, with the host as the device."""

import numpy as np
import pytest

import evt
from evt.api.kernel import compiled_of
from evt.runtime.zeros import Zeros

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("device")

M, N, K = 8, 16, 8
STALE = 77.0
ORDER = torch.arange(M - 1, -1, -1, dtype=torch.int32)

# A function of `y = acc + 1`, the zeros that it needs, and the same in PyTorch if that differs.
VIEWS = {
    "tile": (lambda y, order: y, Zeros.TAIL),
    "gate": (lambda y, order: y[:, ::2] * y[:, 1::2], Zeros.TAIL),
    "heads": (lambda y, order: y.unflatten(-1, (-1, 8)), Zeros.TAIL),
    "first_rows": (lambda y, order: y[:6], Zeros.TAIL),
    "row_sum": (lambda y, order: y.sum(-1) + 1, Zeros.TAIL),
    "later_rows": (lambda y, order: y[2:], Zeros.ALL),
    "one_row": (lambda y, order: y[5], Zeros.ALL),
    "flat": (lambda y, order: y.flatten(), Zeros.ALL),
    "transposed": (lambda y, order: y.T, Zeros.ALL),
    "sums_in_a_row": (lambda y, order: y.sum(-1)[None], Zeros.ALL),
    "scattered": (lambda y, order: evt.scatter(y, order), Zeros.ALL, lambda y, order: y.flip(0)),
}


@pytest.fixture(autouse=True)
def stale_memory(monkeypatch):
    empty_strided = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *x, **y: empty_strided(*x, **y).fill_(STALE))


def operands(ends):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-1, 2, x, generator=generator) for x in ((M, K), (len(ends), N, K)))
    return a.half(), evt.grouped(b.half().mT, torch.tensor(ends, dtype=torch.int32))


def expected(view, ends, elsewhere):
    """NaN marks all that comes from a row of no group."""
    (a, (b, _)), y = operands(ends), torch.full((M, N), torch.nan)
    for start, end, weights in zip((0, *ends), ends, b, strict=False):
        y[start:end] = a[start:end] @ weights + 1
    return view(y, ORDER).nan_to_num(elsewhere).numpy()


@pytest.mark.parametrize("name", VIEWS)
def test_rows_of_no_group_are_zero_in_a_new_result_and_kept_in_out(name):
    view, zeros, *in_torch = VIEWS[name]
    plain = in_torch[0] if in_torch else view
    fused = evt.epilogue(lambda acc, order: view(acc + 1, order))
    kernel = fused.lower(*operands((1, 4)), ORDER)
    assert compiled_of(kernel).lowered.zeros == (zeros,)
    for ends in (1, 4), (0, 7), (0, 0), (3, M), (3, M + 5), ():
        for call in fused, fused, fused.reference, kernel.reference:
            new = np.asarray(call(*operands(ends), ORDER))
            np.testing.assert_array_equal(new, expected(plain, ends, 0))
            out = torch.full_like(torch.from_numpy(new), STALE)
            kept = call(*operands(ends), ORDER, out=out)
            np.testing.assert_array_equal(kept, expected(plain, ends, STALE))


def test_a_result_that_no_row_writes_is_whole():
    fused = evt.epilogue(lambda acc, bias: (acc + bias, bias * 2))
    arguments = *operands((0, 0)), torch.ones(N)
    assert compiled_of(fused.lower(*arguments)).lowered.zeros == (Zeros.TAIL, Zeros.NONE)
    assert fused(*arguments)[1].tolist() == fused.reference(*arguments)[1].tolist() == [2] * N


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_only_a_new_result_in_another_view_is_filled(monkeypatch, is_compiled):
    fused = evt.epilogue(lambda acc: (acc + 1, (acc + 1).T, acc + 1, (acc + 1).T))

    def model(a, b, ends, *given):
        return fused(a, evt.grouped(b, ends), out=(None, None, *given))

    def with_stale_memory(graph, _):
        """Compiled, a call gets its new results from the graph."""
        from torch.fx.experimental.proxy_tensor import make_fx

        def run(*inputs):
            ops = make_fx(graph, tracing_mode="fake")(*inputs)
            for node in ops.graph.find_nodes(op="call_function", target=aten.new_empty.default):
                node.target, node.args = aten.new_full.default, (*node.args, STALE)
            assert "zero" not in ops.code
            ops.recompile()
            return ops(*inputs)

        return run

    aten, filled = torch.ops.aten, []
    zeros, zero_ = torch.zeros, torch.Tensor.zero_
    torch.compiler.reset()
    call = torch.compile(model, fullgraph=True, backend=with_stale_memory) if is_compiled else model
    monkeypatch.setattr(torch, "zeros", lambda x, **y: filled.append(tuple(x)) or zeros(x, **y))
    monkeypatch.setattr(torch.Tensor, "zero_", lambda x: filled.append(tuple(x.shape)) or zero_(x))
    for ends in (1, 4), (2, 3), (0, 0):
        a, b = operands(ends)
        results = call(a, *b, torch.full((M, N), STALE).half(), torch.full((N, M), STALE).half())
        views = [VIEWS[name][0] for name in ("tile", "transposed")] * 2
        for result, view, elsewhere in zip(results, views, (0, 0, STALE, STALE), strict=True):
            np.testing.assert_array_equal(result, expected(view, ends, elsewhere))
    assert filled == [(N, M)] * 3
