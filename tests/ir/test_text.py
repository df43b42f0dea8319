"""A graph's text reads back to the same graph, and no other text reads at all."""

import gc
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import evt
from evt.api.kernel import compiled_of
from evt.call import saved
from evt.ir import from_text, ops, text, to_text
from evt.ir.binding import bind_sizes
from evt.ir.evaluate import evaluate
from evt.ir.printer import format_graph
from tests.cases import CASES
from tests.cases.case import assert_close, leaves
from tests.frontend.tracing import symbolic
from tests.passes.lowering import graphs

STORED = json.loads(Path(__file__).with_name("kernels_of_format_1.json").read_bytes())


def traced_of(kernel):
    lowered = compiled_of(kernel).lowered
    return replace(lowered.traced, graph=lowered.specs.applied(lowered.traced.graph))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_form_reads_back_and_gives_the_same_source(case):
    kernel = case.kernel(case.targets[-1])
    traced = traced_of(kernel)
    for graph in (traced.graph, traced.element_form, compiled_of(kernel).plan.graph):
        read = from_text(to_text(graph))
        assert to_text(read) == to_text(graph) and format_graph(read) == format_graph(graph)
        for field in ("product", "arguments", "results", "guards", "bindings"):
            assert getattr(read, field) == getattr(graph, field)
    loaded = saved._read(saved.save(kernel._function.trace.executable))
    assert loaded.pinned.sources.source == kernel.source


def test_constants_keep_their_types_and_bits():
    numbers = 1, 1.0, True, 0.0, -0.0, float("nan"), -float("inf"), 2**40, 1e-45
    graph = graphs(lambda acc: [evt.where(acc > 0, x, acc) for x in numbers])["propagate"]
    constants = (
        [x for _, x in each.find(evt.ir.nodes.Constant)] for each in (graph, reread(graph))
    )
    assert next(constants) == next(constants)


def reread(graph):
    return from_text(to_text(graph))


def test_a_users_op_is_found_in_this_process_or_refused_by_name(monkeypatch):
    def written():
        hypot = evt.define_op("stranger", numpy=np.hypot, cpp="hypotf({0}, {1})")
        return to_text(reread(symbolic(lambda acc: hypot(acc, 2.0))))

    stored = written()
    gc.collect()
    assert to_text(from_text(stored)) == stored
    monkeypatch.setattr(ops, "_user_ops", {})  # As in another process.
    with pytest.raises(evt.Error, match="the op `stranger`"):
        from_text(stored)


@pytest.fixture(scope="module")
def sample():
    return to_text(traced_of(CASES["qkv_to_cache"].kernel("sm90")).element_form)


def test_any_damage_is_an_error(sample):
    rng = random.Random(0)
    for place in rng.sample(range(len(sample)), 300):
        changed = chr(ord(sample[place]) ^ rng.choice((1, 2, 4)))
        for damaged in (sample[:place], sample[:place] + changed + sample[place + 1 :]):
            with pytest.raises(evt.Error, match=r"damaged|upgrade evt"):
                from_text(damaged)
    for other in ("", "[]", "null", "[" * 100_000, '{"format": "evt Graph"}'):
        with pytest.raises(evt.Error, match="damaged"):
            from_text(other)
    assert to_text(from_text(json.dumps(json.loads(sample), indent=1))) == sample


def signed(edited):
    body = json.loads(edited)
    header = {key: body.pop(key) for key in ("format", "version", "sum")}
    return json.dumps(header | {"sum": text._checksum(body)} | body)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"p_size"', '"p_size; exit(0)"'),
        ('"name": "i0"', '"name": "i0); exit(0"'),
        ('"Pointwise"', '"Graph"'),
        ('"op": "mul"', '"op": ["mul", "exit(0)"]'),
        ('"operands": [0]', '"operands": [9999]'),
        ('"dtype": "f32"', '"dtype": "i32"'),
    ],
)
def test_text_that_was_made_up_brings_no_code_and_no_broken_graph(sample, old, new):
    assert old in sample and from_text(signed(sample))
    with pytest.raises(evt.Error):
        from_text(signed(sample.replace(old, new)))


def test_a_later_format_is_refused(sample):
    with pytest.raises(evt.Error, match=r"format 2.*upgrade evt"):
        from_text(sample.replace('"version": 1', '"version": 2'))


@pytest.mark.parametrize("name", STORED)
def test_kernels_that_were_saved_in_format_1_give_the_same_results(name):
    case, executable = CASES[name], saved._read(json.dumps(STORED[name]))
    inputs = case.inputs(case.sizes[1])
    values = list(inputs.values())
    shapes = [None if x is None else np.shape(x) for x in values]
    results = evaluate(executable.graph, values, bind_sizes(executable.graph, shapes))
    for result, expected in zip(results, leaves(case.reference(inputs)), strict=True):
        assert_close(result, expected, case.tolerance)
