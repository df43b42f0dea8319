"""An argument that the function updates in place is updated for the caller too."""

import pytest

import evt

torch = pytest.importorskip("torch")


def accumulate(acc, residual):
    residual.add_(acc)
    return residual, residual.float().square().sum()


def operands(dtype=torch.float16):
    return *torch.ones(2, 8, 8, dtype=torch.float16), torch.ones(8, 8, dtype=dtype)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_every_call_updates_it(device, is_compiled):
    fused = evt.epilogue(accumulate)
    call = lambda *x: fused(*x)  # noqa: E731
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if is_compiled else call
    a, b, residual = operands()
    for expected in (9, 17, 25):
        assert call(a, b, residual)[0].eq(expected).all() and residual.eq(expected).all()


def test_out_says_where_the_update_goes(device):
    fused, (a, b, residual) = evt.epilogue(accumulate), operands()
    other = torch.zeros_like(residual)
    fused(a, b, residual, out=(other, None))
    assert other.eq(9).all() and residual.eq(1).all()
    fused(a, b, residual, out=(residual, None))
    assert residual.eq(9).all()


def test_autograd_sees_the_update(device):
    def gradients(call):
        a, b, leaf = (x.clone().requires_grad_() for x in operands())
        residual = leaf * 2
        (call(a, b, residual)[1] + residual.sum()).backward()
        return residual, a.grad, leaf.grad

    eager = gradients(lambda a, b, residual: accumulate(a @ b, residual))
    assert all(map(torch.equal, gradients(evt.epilogue(accumulate)), eager))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda acc, x: x.add_(acc).T, torch.float16), (lambda acc, x: x.add_(acc), torch.float32)],
)
def test_an_update_that_no_result_holds_is_refused(device, function, dtype):
    with pytest.raises(evt.Error, match="the whole of it") as caught:
        evt.epilogue(function)(*operands(dtype))
    assert caught.value.location.line == function.__code__.co_firstlineno


def test_a_wide_argument_is_updated_if_it_is_returned_in_its_type(device):
    a, b, residual = operands(torch.float32)
    evt.epilogue(lambda acc, x: x.add_(acc).to(x.dtype))(a, b, residual)
    assert residual.eq(9).all()


def test_a_tensor_that_cannot_be_written_is_refused(device):
    a, b, residual = operands()
    with pytest.raises(evt.Error, match="cannot be updated in place"):
        evt.epilogue(accumulate)(a, b, residual.requires_grad_())
