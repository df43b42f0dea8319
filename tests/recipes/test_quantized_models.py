"""The example and the benchmark of quantised weights, at tiny sizes and on the host."""

from functools import partial
from itertools import count

import pytest

import evt
from tests.api import host_device
from tests.recipes.examples import import_example

torch = pytest.importorskip("torch")
example = import_example("quantized")

from benchmarks import quantized as benchmark  # noqa: E402

NUMBERS = count()


@pytest.fixture(autouse=True)
def device(monkeypatch):
    torch.manual_seed(0)
    return host_device.install(monkeypatch)


def anew(recipe):
    """Launches on the host must not stay in a recipe that other tests call."""
    return recipe.options(name=f"on_host_{next(NUMBERS)}")


@pytest.mark.parametrize("name", example.FORMATS)
def test_the_example_decodes_what_it_packs(name):
    w = torch.randn(136, 192)
    b, decoded = example.FORMATS[name][0](w)
    found = anew(evt.recipes.linear)(torch.eye(192).bfloat16(), b)
    assert torch.equal(found, decoded.T.bfloat16())
    assert example.error(decoded, w) < 0.125


@pytest.mark.parametrize("name", ["gptq", "block-fp8"])
def test_the_examples_logits_are_as_accurate_as_pytorchs(name, device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=3, initializer_range=0.1)
    monkeypatch.setattr(example, "run", lambda f, a, b, on, **more: anew(f)(a, b, **more))
    with torch.no_grad():
        stock = transformers.LlamaForCausalLM(config).bfloat16()
        own, plain, exact = example.logits_of(stock, name, torch.randint(64, (2, 24)))
    assert example.error(own, exact) <= 1.25 * example.error(plain, exact)  # Roundings differ.
    assert len(device.launches) == 4


@pytest.mark.parametrize("name", benchmark.TABLES)
def test_the_benchmark_compares_one_function(name, monkeypatch, capsys):
    def compare(contenders, copies):
        return {name: float(call(copies - 1) is not None) for name, call in contenders.items()}

    def stand_in(given):
        after = benchmark.gate_to_fp8 if name == "fp8_swiglu" else table.exact
        return partial(after, benchmark.plain(given)())

    monkeypatch.setattr(benchmark, "compare", compare)
    monkeypatch.setattr(benchmark, "copies_needed", lambda _: 2)
    monkeypatch.setattr(benchmark, "EXPERTS", 3)
    table = benchmark.TABLES[name]._replace(shapes=[(12, 256, 256)], peers={"Peer": stand_in})
    table = table._replace(epilogue=anew(table.epilogue))
    for libraries in (["Peer"], []):
        benchmark.report(table, libraries, "cpu")
    rows = [x.strip("| ").split(" | ") for x in capsys.readouterr().out.split("\n") if "12×" in x]
    assert [len(row) for row in rows] == [7, 4]
    bound = 4 if name == "fp8_swiglu" else 1  # In per cent: a few roundings of the result's type.
    assert all(float(rows[0][place].strip("%")) < bound for place in (3, 6))
