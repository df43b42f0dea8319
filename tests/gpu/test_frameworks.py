"""Calls from each framework. All use one kernel, so they share a single build."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import evt

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

M, N, K = 129, 504, 72
SLOW = 50_000_000  # Clock cycles: long enough that work on the wrong stream would run first.


@evt.epilogue(config={"tile": (128, 128, 64), "schedule": "pingpong", "cluster": (1, 1)})
def block(acc, bias, residual, alpha, gain):
    y = alpha * gain * acc + bias + residual
    return y, y.sum(dim=-1)


def inputs(seed=0, m=M):
    """Small whole numbers, so that every result is exact. `b` is row-major, as JAX has it."""
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-2, 3, s).astype(np.float16) for s in ((m, K), (K, N), (N,), (m, N))]
    return [*arrays, 2.0, np.array(seed % 3 + 1, np.float32)]


def convert(function, values):
    return [function(x) if isinstance(x, np.ndarray) else x for x in values]


def on_torch(values):
    return convert(lambda x: torch.from_numpy(x).cuda(), values)


def check(results, values, to_host=lambda tensor: tensor.cpu().numpy()):
    a, b, bias, residual, alpha, gain = convert(lambda x: x.astype(np.float64), values)
    y = alpha * gain * (a @ b) + bias + residual
    np.testing.assert_array_equal(to_host(results[0]), y)
    np.testing.assert_array_equal(to_host(results[1]), y.sum(-1))


def test_torch():
    for seed, m in enumerate((M, M, 1, 1000, 0)):
        values = inputs(seed, m)
        values[4] = float(-seed)
        results = block(*on_torch(values))
        assert all(result.is_cuda for result in results)
        check(results, values)


def test_out_in_place():
    for seed in range(2):
        tensors = on_torch(inputs(seed))
        out = tensors[3], torch.full((M,), torch.nan, device="cuda")
        assert block(*tensors, out=out) is out
        check(out, inputs(seed))


def test_side_stream():
    a, *rest = on_torch(inputs())
    block(a, *rest)
    late, stream = torch.zeros_like(a), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW)
        late.copy_(a)
        check(block(late, *rest), inputs())


def test_a_thread_that_has_not_used_cuda():
    tensors = on_torch(inputs())
    out = torch.zeros_like(tensors[3]), torch.zeros(M, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(block, *tensors, out=out).result()
    check(out, inputs())


def test_cuda_graph_replay():
    tensors, graph = on_torch(inputs()), torch.cuda.CUDAGraph()
    block(*tensors)
    with torch.cuda.graph(graph):
        results = block(*tensors)
    for seed in (1, 2):
        for tensor, fresh in zip(tensors, on_torch(inputs(seed)), strict=True):
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(fresh)
        graph.replay()
        check(results, inputs(seed))


def test_torch_compile():
    @torch.compile(fullgraph=True)
    def model(a, *rest):
        y, total = block(-a, *rest)
        return y, -total

    for seed, (m, alpha) in enumerate(((M, 2.0), (200, 3.0), (64, -1.0))):
        values = inputs(seed, m)
        values[4] = alpha
        y, total = model(*on_torch(values))
        check((y, -total), [-values[0], *values[1:]])


def test_autocast_and_make_fx_after_a_warm_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    a, b, *rest = on_torch(inputs())
    for _ in range(2):
        block(a, b, *rest)
    with torch.autocast("cuda", torch.float16):
        for _ in range(2):
            check(block(a.float(), b.bfloat16(), *rest), inputs())
    with torch.autocast("cuda", torch.bfloat16):  # The shortcut for f16 must not serve here.
        assert block(a, b, *rest)[0].dtype == torch.bfloat16
    graph = make_fx(lambda a: block(a, b, *rest))(torch.zeros_like(a))
    check(graph(a), inputs())


def test_a_value_read_from_the_gpu_is_followed_and_can_be_captured():
    a, b = on_torch(inputs())[:2]
    gain = torch.nn.Parameter(torch.ones((), device="cuda"), requires_grad=False)
    # The value decides only the results' structure, and leaves the math alone.
    fused = evt.epilogue(lambda acc: {float(gain): acc})
    assert list(fused(a, b)) == list(fused(a, b)) == [1.0]
    gain.data.fill_(2.0)
    assert list(fused(a, b)) == [2.0]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused(a, b)[2.0]
    graph.replay()
    assert torch.equal(y, a @ b)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        arrays = convert(cupy.asarray, inputs())
        results = block(*arrays)
        assert all(isinstance(result, cupy.ndarray) for result in results)
        check(results, inputs(), cupy.asnumpy)
        check(block(*arrays, out=(arrays[3], None)), inputs(), cupy.asnumpy)


class Foreign:
    """An array that evt can know only through DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def test_dlpack():
    a, *rest = on_torch(inputs())
    late, out = torch.zeros_like(a), (torch.zeros_like(rest[2]), torch.zeros(M, device="cuda"))
    arrays = [Foreign(x) if isinstance(x, torch.Tensor) else x for x in (late, *rest)]
    with pytest.raises(evt.Error, match="out="):
        block(*arrays)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        late.copy_(a)
        block(*arrays, out=tuple(map(Foreign, out)))
        check(out, inputs())


@pytest.mark.parametrize("is_jitted", [False, True], ids=["eager", "jit"])
def test_jax(is_jitted):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")

    def model(a, b, bias, residual, gain):
        return block(-a, b, bias, residual, 2.0, gain)

    values = inputs()
    arrays = [jax.numpy.asarray(x) for x in values if isinstance(x, np.ndarray)]
    results = (jax.jit(model) if is_jitted else model)(*arrays)
    assert all(isinstance(result, jax.Array) for result in results)
    check(results, [-values[0], *values[1:]], np.asarray)


def test_launch_errors_name_the_argument():
    a, b, bias, residual, *numbers = tensors = on_torch(inputs())
    kernel = block.lower(*tensors)
    shifted = torch.zeros(M * N + 1, dtype=a.dtype, device="cuda")[1:].view(M, N)
    with pytest.raises(evt.Error, match=r"residual.*align|align.*residual"):
        kernel(a, b, bias, shifted, *numbers)
    with pytest.raises(evt.Error, match="`bias` is not on a GPU"):
        kernel(a, b, bias.cpu(), residual, *numbers)
    with pytest.raises(evt.Error, match="`b` has strides"):
        kernel(a, b.T.contiguous().T, bias, residual, *numbers)
    with pytest.raises(evt.Error, match="overlaps `a`"):
        kernel(residual[:, :K], b, bias, residual, *numbers, out=(residual, None))
    check(kernel(*tensors), inputs())
