"""What the pass takes from a graph, and that the graph still means the same."""

import math

import pytest

import evt
from tests.inductor.architectures import assert_trains_as_eager_does
from tests.inductor.models import Decoder, Encoder, F, tokens, torch

M, N, K = 24, 64, 32


@pytest.fixture(autouse=True)
def seed(tf32):
    torch.manual_seed(0)


def kernel_names(fused):
    return [x.found.compiled.name for x in fused.outcomes if not isinstance(x.found, str)]


def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def needs_another_kernel(x, w, y):
    h = (x @ w).relu()
    return h * h.cumsum(-1), h + y


FUSED = [
    (lambda x, w, y: F.gelu(x @ w + y[0]), "mm_add_gelu"),
    (lambda x, w, y: tanh_gelu(x @ w), "mm_gelu"),
    (lambda x, w, y: (h := x @ w) * h.sigmoid(), "mm_silu"),
    (lambda x, w, y: (h := x @ w) * (1.702 * h).sigmoid(), "mm_mul_sigmoid"),
    (lambda x, w, y: torch.addmm(y, x, w, beta=0.5, alpha=2).relu(), "mm_mul_add_relu"),
    (lambda x, w, y: F.glu(x @ w), "mm_glu"),
    (lambda x, w, y: torch.mul(*(x @ w).chunk(2, -1)), "mm_mul"),
    (lambda x, w, y: (h := x @ w)[:, 0::2] * h[:, 1::2], "mm_mul"),
    (lambda x, w, y: ((x @ w) * (1 - y.tanh() ** 2)).sum(0), "mm_tanh_pow_sub_mul"),
    (lambda x, w, y: (x @ w).masked_fill(y > 0, -math.inf), "mm_gt_where"),
    (
        lambda x, w, y: (x @ w).clamp(-1, 1).view(-1, 2, 32) + y.view(-1, 2, 32),
        "mm_clamp_min_clamp_max_add",
    ),
    (lambda x, w, y: ((x @ w).exp() > 1, (x @ w.flip(0)).square().mean()), "mm_exp_gt_pow_mean"),
    (lambda x, w, y: (x.view(2, -1, K) @ w.T.repeat(2, 1, 1).mT).tanh(), "mm_tanh"),
    (lambda x, w, y: (x @ w).view(-1, 2, 32).transpose(0, 1).contiguous(), "mm"),
    (lambda x, w, y: F.layer_norm(x @ w + y, (N,)), "mm_add"),
    (lambda x, w, y: (x.repeat(2, 1) @ w.contiguous()).relu(), "mm_relu"),
    (needs_another_kernel, "mm_relu_add"),
]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("function", "name"), FUSED)
def test_a_region_means_what_its_nodes_do(fused, function, name, dynamic):
    x, w, y = torch.randn(M, K), torch.randn(N, K).T / 4, torch.randn(M, N)
    for tensor in (x, y) if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    torch.testing.assert_close(fused(function)(x, w, y), function(x, w, y), atol=2e-5, rtol=2e-5)
    assert kernel_names(fused) == [name]


@pytest.mark.parametrize("dynamic", [False, True])
def test_experts_read_their_rows_where_they_lie(fused, dynamic):
    def function(x, rows, experts, offsets):
        gate, up = torch._grouped_mm(x[rows], experts.mT, offsets).chunk(2, -1)
        return gate.relu() * up

    whole = torch.randint(-1, 2, (3, 64, 32)).bfloat16()
    experts = torch.nn.Parameter(whole.clone(), requires_grad=False)
    values = whole[0, :9], torch.arange(-9, 9), experts, torch.tensor([7, 7, 18], dtype=torch.int32)
    torch.testing.assert_close(fused(function, dynamic=dynamic)(*values), function(*values))
    (outcome,) = fused.outcomes
    assert outcome.found.compiled.plan.graph.product.gathers


def test_quantised_and_grouped_products(fused):
    def function(q, f, scale, x, experts, offsets):
        scaled = torch._scaled_mm(f, f.T, scale, scale, out_dtype=torch.bfloat16)
        grouped = torch._grouped_mm(x, experts.mT, offsets)
        return (torch._int_mm(q, q.T) * scale).bfloat16(), scaled.relu(), grouped.relu()

    whole = torch.randint(-2, 3, (3, 64, 32))
    values = whole[0].to(torch.int8), whole[1].to(torch.float8_e4m3fn), torch.tensor(0.5)
    values += whole[2].bfloat16(), whole.bfloat16(), torch.tensor([7, 7, 64], dtype=torch.int32)
    torch.testing.assert_close(fused(function)(*values), function(*values))
    assert len(kernel_names(fused)) == 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: x @ w + w[0], "nothing that evt would gain on"),
        (lambda x, w: (x @ w).cumsum(0), "nothing that evt would gain on"),
        (lambda x, w: (x[:, 1:] @ w[1:]).relu(), "The kernel is SM80's"),
        (lambda x, w: (x @ w[:, :61]).relu(), "not aligned to 16 bytes"),
        (lambda x, w: (x.double() @ w.double()).relu(), "float64"),
    ],
)
def test_explain_says_why_a_product_stays(function, reason):
    explanation = evt.torch.explain(function, torch.randn(M, K), torch.randn(N, K).T)
    (sentence,) = explanation.skipped
    assert reason in sentence and reason in str(explanation) and not explanation.kernels


def test_a_head_with_unaligned_rows_is_taken_though_nothing_follows(fused):
    x, w = (torch.randint(-2, 3, shape).bfloat16() for shape in ((M, K), (1027, K)))
    assert torch.equal(fused(F.linear)(x, w), F.linear(x, w))
    assert kernel_names(fused) == ["mm"]


@pytest.mark.parametrize(("rows", "names"), [(1, ["mm_add"]), (64, ["mm_add"]), (65, [])])
def test_a_layer_with_few_rows_is_taken_though_only_a_bias_follows(fused, rows, names):
    x, w, b = (torch.randint(-1, 2, size).bfloat16() for size in ((rows, 512), (1024, 512), [1024]))
    assert torch.equal(fused(F.linear)(x, w, b), F.linear(x, w, b))
    assert kernel_names(fused) == names


def test_float32_is_not_rounded_to_tf32_unasked():
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    (sentence,) = evt.torch.explain(lambda x: (x @ x).relu(), torch.randn(N, N)).skipped
    assert "TF32" in sentence


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_explain_gives_kernels_with_no_gpu(device):
    model = torch.nn.Sequential(Decoder(), Encoder()).bfloat16().to(device)
    explanation = evt.torch.explain(model, tokens(2, 128).to(device))
    sources = {kernel.name: kernel.source for kernel in explanation.kernels}
    assert "fast::gelu(" in sources["mm_add_gelu"]
    assert "sm90::Halves, /*kParts=*/2" in sources["mm_silu_mul"]
    assert "mm_silu_mul" in str(explanation)


@pytest.mark.parametrize("shape", [(2, 128), (3, 17), (16, 1)])
def test_rope_joins_its_product_at_any_length(shape):
    kernel, *_ = evt.torch.explain(Decoder().bfloat16(), tokens(*shape)).kernels
    assert kernel.name == "mm_mul_neg_cat_add" and "Slow" not in str(kernel.explain())


def test_a_fault_of_evts_own_leaves_the_product_to_inductor(fused, monkeypatch):
    monkeypatch.setattr("evt.inductor.search.siblings_of", None)
    x = torch.randn(N, N)
    with pytest.warns(RuntimeWarning, match="evt failed on a product"):
        torch.testing.assert_close(fused(lambda x: (x @ x.T).relu())(x), (x @ x.T).relu())


@pytest.mark.filterwarnings("error:evt ")
def test_a_hugging_face_model(fused):
    assert_trains_as_eager_does("GPTNeoXForCausalLM", fused, "cpu")
    assert kernel_names(fused)


def test_the_gradient_of_gelu_takes_the_fast_form(fused):
    x, w, v = (torch.randn(shape, requires_grad=True) for shape in ((M, K), (K, N), (N, K)))
    fused(lambda: F.gelu(x @ w) @ v)().sum().backward()
    assert any("normal_cdf" in name for name in kernel_names(fused))


def test_all_sums_of_a_norms_gradient_stay_together(fused):
    """Inductor does those over rows and over columns in one pass."""
    x, w, norm = (
        torch.randn(M, 384, requires_grad=True),
        torch.randn(384, K),
        torch.nn.LayerNorm(384),
    )
    fused(lambda: norm(x) @ w)().sum().backward()
    assert fused.outcomes and not any("sum" in name for name in kernel_names(fused))


def test_a_residual_stream_is_rounded_at_every_other_add(fused):
    def stream(h, w):
        for _ in range(4):
            h = h + F.layer_norm(h, (N,)) @ w
        return h

    h, w = torch.randn(M, N).bfloat16() * 64, torch.randn(N, N).bfloat16() / 8
    actual, exact = fused(stream)(h, w), stream(h.float(), w.float())
    assert [isinstance(x.found, str) for x in fused.outcomes] == [True, False, True, False]
    assert (actual - exact).norm() < 0.8 * (stream(h, w) - exact).norm()


def test_a_stream_of_few_rows_is_rounded_no_more_often(fused):
    """The first product is taken alone, and the second still repeats the add between them."""

    def stream(h, w):
        for _ in range(2):
            h = h + F.layer_norm(h, (512,)) @ w
        return h

    h, w = torch.randn(8, 512).bfloat16() * 64, torch.randn(512, 512).bfloat16() / 32
    actual, exact = fused(stream)(h, w), stream(h.float(), w.float())
    assert kernel_names(fused) == ["mm", "mm_add"]
    assert (actual - exact).norm() < 0.8 * (stream(h, w) - exact).norm()


def test_a_sum_that_only_a_norm_reads_is_not_rounded(fused):
    def post_norm(h, w):
        return F.layer_norm(h + h @ w, (N,))

    fused(post_norm)(torch.randn(M, N).bfloat16(), torch.randn(N, N).bfloat16())
    assert [isinstance(x.found, str) for x in fused.outcomes] == [True]


def test_a_kernel_repeats_only_the_last_add_of_a_stream(fused):
    def stream(h, w):
        h = h.new_full(h.shape, 0.5) + h @ w
        for _ in range(3):  # With this k, they stay with Inductor.
            h = h + F.layer_norm(h, (N,))[:, 1:].contiguous() @ w[1:]
        return h + F.layer_norm(h, (N,)) @ w

    h, w = torch.randn(M, N).bfloat16(), torch.randn(N, N).bfloat16() / 8
    torch._dynamo.mark_dynamic(h, 0)
    torch.testing.assert_close(fused(stream)(h, w), stream(h, w), atol=0.1, rtol=0.02)
    assert len(fused.outcomes[-1].found.translation.tensors) == 2
