"""At any sizes that a kernel's guards allow, it stays inside its tensors and agrees with NumPy."""

import itertools
import random

import numpy as np
import pytest

import evt
from evt.ir import nodes
from evt.ir.binding import extents
from tests.passes.lowering import graph_of
from tests.passes.random_sizes import Program


def allowed_sizes(graph, rng):
    """Small sizes at which every guard holds, in a random order."""
    dims = [dim for parameter in graph.arguments for dim in parameter.spec.shape]
    names = [*"lmnk", *sorted({name for dim in dims for name in dim.symbols} - set("lmnk"))]
    tries = itertools.count()

    def extend(sizes):
        decided = (guard for guard in graph.guards if guard.symbols <= sizes.keys())
        if next(tries) > 1500 or not all(guard.holds(sizes) for guard in decided):
            return None
        if len(sizes) == len(names):
            return sizes
        name = names[len(sizes)]
        values = rng.sample(range(7), 7) + ([] if name in "lmnk" else list(range(7, 37)))
        return next(filter(None, (extend(sizes | {name: value}) for value in values)), None)

    while sizes := extend({}):
        yield sizes


def assert_in_bounds(graph, sizes, note):
    """Every point that a view's bounds let through. NumPy itself would forgive a negative index."""
    for node, action in graph.find(nodes.Load | nodes.Store):
        shape = (axis.extent.evaluate(sizes) for axis in graph.product.axes)
        is_in_gemm = node in graph.gemm_nodes
        used = action.view.variables
        shape = [n if is_in_gemm or x in used else 1 for x, n in zip("lmn", shape, strict=True)]
        points = dict(zip("lmn", np.indices(shape), strict=True))
        inside = np.full(shape, True)
        for index, limit in action.view.bounds:
            position = index.evaluate(points, sizes)
            inside &= (position >= 0) & (position < limit.evaluate(sizes))
        tensor = extents(graph.spec_of(action), sizes)
        for index, extent in zip(action.view.coordinates, tensor, strict=True):
            position = index.evaluate(points, sizes)
            is_outside = inside & ((position < 0) | (position >= extent))
            assert not is_outside.any(), f"{action} leaves {tensor}\n{note}"


def arrays(shapes, rng):
    values = np.random.default_rng(rng.randrange(100))
    return [values.integers(-9, 10, shape).astype(np.float16) for shape in shapes]


def as_spec(array, product, rng):
    """Each axis as one of the product's that is as long, as a number, or by a name of its own."""
    axes = (
        rng.choice([*(x for x in product if product[x] == size), size, f"s{rng.randrange(999)}"])
        for size in array.shape
    )
    return evt.spec(f"f16[{','.join(map(str, axes))}]", align=1)


def check(seed, with_specs):
    """How many sizes were tried."""
    program, rng = Program(seed), random.Random(seed)
    *batch, m, n = program.product
    example = [(*batch, m, 8), (8, n), *(x.shape for x in program.arguments.values())]
    given = arrays(example, rng)
    if with_specs:
        product = dict(zip("nml", program.product[::-1], strict=False))
        operands = map(evt.spec, (f"f16[{'l,' * len(batch)}m,k]", "f16[n,k].T"))
        given = [*operands, *(as_spec(x, product, rng) for x in given[2:])]
    try:
        kernel = evt.epilogue(program.function, out_dtype=evt.f32).lower(*given)
    except evt.Error as error:
        assert "broke the graph" not in str(error), program
        assert with_specs or error.location.file == "<sizes>", program
        return 0

    graph = graph_of(kernel)
    specs = graph.product.a, graph.product.b, *(x.spec for x in graph.arguments)
    calls = [] if with_specs else [example]
    for sizes in itertools.islice(allowed_sizes(graph, rng), 8):
        assert_in_bounds(graph, sizes, f"{program}\n# at {sizes}")
        calls.append([extents(spec, sizes) for spec in specs])
    for shapes in calls:
        a, b, *arguments = arrays(shapes, rng)
        try:
            expected = program.function(a.astype(np.float32) @ b, *arguments)
        except (ValueError, ZeroDivisionError):
            # NumPy infers no -1, and divides by no size, where there are no elements.
            assert any(0 in shape for shape in shapes), f"{program}\n# at {shapes}"
        else:
            actual = kernel.reference(a, b, *arguments)
            assert actual.shape == expected.shape, f"{program}\n# at {shapes}"
            np.testing.assert_array_equal(actual, expected, f"{program}\n# at {shapes}")
    return len(calls)


@pytest.mark.parametrize(("with_specs", "least"), [(False, 70), (True, 25)])
def test_loads_and_stores_are_in_bounds_under_the_guards(with_specs, least):
    assert sum(check(seed, with_specs) > 1 for seed in range(100)) >= least


@pytest.mark.parametrize("is_finished", [False, True], ids=["gemm", "finisher"])
def test_a_stage_with_no_points_loads_nothing(is_finished):
    def function(acc, square, column):
        # This holds n to 0 or 1, so `column` is read at its first row, whatever the point.
        return (acc.sum(0) if is_finished else acc) + (square + column).reshape(-1)

    specs = "f16[m,k]", "f16[n,k].T", "f16[n,n]", "f16[n,1]"
    kernel = evt.epilogue(function).lower(*(evt.spec(x, align=1) for x in specs))
    for n in (0, 1):
        a, b, *arguments = arrays([(2, 3), (3, n), (n, n), (n, 1)], random.Random(0))
        expected = function(a @ b, *arguments)
        np.testing.assert_array_equal(kernel.reference(a, b, *arguments), expected)
