"""The back end on downloaded models, beside Inductor and float32. It prints the errors."""

import copy
from functools import partial
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.gpu

MANUAL = Path(__file__).parents[2] / "docs"
DEVICE, BATCH, LENGTH, STEPS = "cuda", 8, 256, 200
MODELS = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}


def load(name):
    """Without dropout, which would differ from run to run."""
    torch.compiler.reset()
    model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    if "Causal" in MODELS[name]:
        model.loss_type = "ForCausalLM"  # Else GPT-2 logs a warning, which breaks the graph.
    return model.to(DEVICE).eval()


def batches(name, count):
    """Inputs and labels: passages of the manual, or blurred noise."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randint, size=(BATCH,), generator=generator)
    if "Image" in MODELS[name]:
        for _ in range(count):
            noise = torch.randn(BATCH, 3, 14, 14, generator=generator)
            yield torch.nn.functional.interpolate(noise, 224, mode="bilinear"), draw(1000)
        return
    text = "\n".join(page.read_text("utf-8") for page in sorted(MANUAL.glob("*.md")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, return_tensors="pt").input_ids[0]
    for _ in range(count):
        x = tokens[draw(len(tokens) - LENGTH)[:, None] + torch.arange(LENGTH)]
        if "Masked" in MODELS[name]:
            is_hidden = torch.rand(x.shape, generator=generator) < 0.15
            yield x.masked_fill(is_hidden, tokenizer.mask_token_id), x.where(is_hidden, -100)
        else:
            yield x, x


def loss_of(model, x, labels):
    return model(x.to(model.dtype) if x.is_floating_point() else x, labels=labels).loss


def median_errors(name, outcome):
    """Over the rows of `outcome(model, compile_, x, labels)`: evt's, and Inductor's."""
    narrow = load(name).bfloat16()
    batch = [tensor.to(DEVICE) for tensor in next(batches(name, 1))]
    exact = outcome(copy.deepcopy(narrow).float(), lambda function: function, *batch)
    compilers = (partial(torch.compile, backend=backend) for backend in ("evt", "inductor"))
    own, other = (
        ((outcome(narrow, x, *batch) - exact).norm(dim=-1) / exact.norm(dim=-1)).median()
        for x in compilers
    )
    print(f"{name}, {outcome.__name__}: evt {own:.3%}, Inductor {other:.3%}")
    return own, other


@pytest.mark.parametrize("name", MODELS)
def test_results_are_as_close_to_float32_as_inductors(name):
    """By the median token, since in GPT-2 a few tokens have most of the error, by chance."""

    @torch.no_grad()
    def logits(model, compile_, x, _):
        return compile_(model)(x.to(model.dtype) if x.is_floating_point() else x).logits

    own, other = median_errors(name, logits)
    assert own <= 1.15 * other


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_as_close_to_float32_as_inductors(name):
    def gradients(model, compile_, x, labels):
        loss = compile_(loss_of)(model, x, labels)
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    own, other = median_errors(name, gradients)
    assert own <= 1.25 * other  # Two ways of rounding differ by chance, too.


@pytest.mark.parametrize("name", [name for name, kind in MODELS.items() if "Causal" in kind])
def test_fine_tuning_follows_the_same_loss_curve(name):
    def curve(backend):
        model, losses = load(name), []
        run, optimizer = (
            torch.compile(loss_of, backend=backend),
            torch.optim.AdamW(model.parameters(), 3e-5),
        )
        for batch in batches(name, STEPS):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = run(model, *(x.to(DEVICE) for x in batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    ours, inductors = curve("evt"), curve("inductor")
    apart = (ours / inductors - 1).abs()
    print(f"{name}: {ours[0]:.3f} to {ours[-1]:.3f}, at most {apart.max():.3%} from Inductor's")
    assert ours[-STEPS // 10 :].mean() < ours[: STEPS // 10].mean()
    assert apart.max() < 0.02 and apart.mean() < 0.005
