import pytest

from tests.api import host_device


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """A graph from an earlier run would skip the pass."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))


@pytest.fixture
def tf32():
    """The host multiplies exactly, so float32 shows small errors."""
    matmul = pytest.importorskip("torch").backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


@pytest.fixture
def fused(device):
    """Runs a function with only the pass, which takes far less time than all of Inductor."""
    import torch
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    from evt.inductor.rewrite import fuse_products

    def compiler(module, _):
        compile_.outcomes += fuse_products(module.graph, lambda _: True)
        module.graph.lint()
        module.recompile()
        return module

    def compile_(function, **options):
        backend = aot_autograd(
            fw_compiler=compiler,
            decompositions=select_decomp_table(),
            partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
        )
        return torch.compile(function, backend=backend, fullgraph=True, **options)

    compile_.outcomes = []
    return compile_


@pytest.fixture
def device(monkeypatch):
    return install(monkeypatch)


def install(monkeypatch):
    """The back end takes the host for its card, and Inductor writes C++ for the rest."""
    device = host_device.install(monkeypatch)
    import torch

    from evt.inductor import backend

    monkeypatch.setattr(backend, "find_obstacle", lambda _: None)
    monkeypatch.setattr(backend, "is_on_card", lambda _: True)
    torch.compiler.reset()
    return device
