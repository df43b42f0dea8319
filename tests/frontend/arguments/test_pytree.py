import enum
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from evt.frontend.arguments.adapters import register_adapter
from evt.frontend.arguments.call import flatten_out, flatten_results
from evt.frontend.arguments.constexpr import Constexpr
from evt.frontend.arguments.containers import register_pytree_node
from evt.frontend.arguments.pytree import flatten
from evt.frontend.arguments.specs import spec
from evt.ir.dtypes import bf16
from evt.ir.errors import ArgumentError


@dataclass(frozen=True, slots=True)
class Quant:
    scale: object
    bits: Constexpr[int] = 8


class Pair(NamedTuple):
    first: object
    second: object


class Mode(enum.IntEnum):
    FAST = 1


def structure(tree):
    return flatten(tree, "x")[1]


def difference(expected, given):
    try:
        expected.arrange(given, given.paths)
    except ArgumentError as error:
        return error.message
    return None


def test_every_container_round_trips_with_paths():
    tree = (
        [1, {"b": 2, "a": Quant(3)}],
        Pair(4, None),
        SimpleNamespace(z=5, mode="tanh"),
        OrderedDict({0: 6}),
        defaultdict(list, k=deque([7])),
    )
    leaves, found = flatten(tree, "x")
    assert leaves == [1, 2, 3, 4, 5, 6, 7]
    assert found.paths == (
        *("x[0][0]", "x[0][1]['b']", "x[0][1]['a'].scale", "x[1].first"),
        *("x[2].z", "x[3][0]", "x[4]['k'][0]"),
    )
    assert repr(found.unflatten(leaves)) == repr(tree)


@pytest.mark.parametrize(
    ("scalar", "expected"),
    [(np.float64(2), 2.0), (ml_dtypes.bfloat16(2), 2.0), (np.uint8(2), 2), (np.True_, True)],
)
def test_numpy_scalars_are_numbers(scalar, expected):
    (leaf,), _ = flatten(scalar, "x")
    assert (type(leaf), leaf) == (type(expected), expected)


@pytest.mark.parametrize(
    "value", [None, "tanh", Mode.FAST, bf16, np.float16, np.dtype("f4"), np.tanh, abs, Quant]
)
def test_choices_are_fixed_without_an_annotation(value):
    leaves, found = flatten([value], "x")
    assert leaves == []
    assert found.unflatten([])[0] is value


def test_a_torch_dtype_is_fixed():
    torch = pytest.importorskip("torch")
    assert structure(torch.float16) != structure(torch.bfloat16)


def test_numbers_do_not_change_the_structure():
    assert len({structure([Quant(value)]) for value in (1, 2.5, True, spec("f32[]"))}) == 1


def test_constants_are_told_apart_by_type_and_bits():
    def constants():
        plain = [1, 1.0, True, 0.0, -0.0, float("nan"), np.float32(1), 1j, "1", None]
        wrappers = (lambda x: x, lambda x: (x,), lambda x: frozenset({x}), Quant, slice)
        return [structure(Quant(0, wrap(value))) for value in plain for wrap in wrappers]

    assert len(set(constants())) == 50
    assert constants() == constants()
    assert structure({1: 0}) != structure({True: 0})


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"k": [0, object()]}, r"x\['k'\]\[1\]: this object is no tensor"),
        ([Fraction(1, 2)], r"x\[0\]: this Fraction"),
        ([1j], r"x\[0\]: this complex"),
        (Quant(np.zeros(2)), r"x\.scale: .*float64"),
        (Quant(1, [8]), r"x\.bits: .*hashable"),
        (Quant(1, np.zeros(2, "f4")), r"x\.bits: a tensor cannot be fixed"),
        (Quant(1, (spec("f32[]"),)), r"x\.bits: a tensor cannot be fixed"),
    ],
)
def test_bad_leaves_are_refused_by_path(tree, message):
    with pytest.raises(ArgumentError, match=f"^{message}"):
        flatten(tree, "x")


def test_a_container_may_recur_but_not_hold_itself():
    shared = [1]
    assert flatten([shared, shared], "x")[0] == [1, 1]
    shared.append({"again": shared})
    with pytest.raises(ArgumentError, match=r"^x: this holds itself"):
        flatten(shared, "x")


def test_nesting_has_a_limit():
    tree = 1
    for _ in range(2000):
        tree = [tree]
    with pytest.raises(ArgumentError, match="deep"):
        flatten(tree, "x")


def test_a_dataclass_is_rebuilt_without_running_its_checks_again():
    @dataclass(kw_only=True)
    class Scaled:
        scale: float
        double: float = field(init=False)

        def __post_init__(self):
            self.scale = float(self.scale) + 1
            self.double, self.extra = 2 * self.scale, 7

        @cached_property
        def lazy(self):
            return self.scale * 2

    scaled = Scaled(scale=1)
    assert scaled.lazy == 4
    leaves, found = flatten(scaled, "x")
    assert leaves == [2, 4, 7]
    rebuilt = found.unflatten(["s", "d", "e"])
    assert (rebuilt.scale, rebuilt.double, rebuilt.extra, rebuilt.lazy) == ("s", "d", "e", "ss")


def test_a_registered_node():
    class Packed:
        def __init__(self, data, bits):
            self.data, self.bits = data, bits

    with pytest.raises(ArgumentError, match="register_pytree_node"):
        flatten(Packed(1, 4), "x")
    functions = lambda x: ([x.data], [x.bits], ["data"]), lambda bits, xs: Packed(*xs, *bits)
    register_pytree_node(Packed, *functions)
    leaves, found = flatten(Packed(1, 4), "x")
    assert (leaves, found.paths) == ([1], ("x.data",))
    assert vars(found.unflatten([9])) == {"data": 9, "bits": 4}
    assert difference(found, structure(Packed(1, 4.0))) == "x: expected [4], got [4.0]"
    with pytest.raises(ArgumentError, match="already"):
        register_pytree_node(Packed, *functions)


def test_an_adapter_serves_subclasses_inside_containers():
    @dataclass
    class Wrapped:
        value: object

    class Derived(Wrapped):
        pass

    assert structure([Derived(1)]).paths == ("x[0].value",)
    register_adapter(Wrapped)(lambda wrapped: {"v": wrapped.value})
    leaves, found = flatten([Derived(Wrapped(np.int32(3)))], "x")
    assert (leaves, found.paths) == ([3], ("x[0]['v']['v']",))

    register_adapter(Derived)(lambda derived: derived)
    with pytest.raises(ArgumentError, match=r"^x\[0\]: .*adapts to itself"):
        flatten([Derived(1)], "x")
    for taken in (Wrapped, float, np.ndarray):
        with pytest.raises(ArgumentError, match="already"):
            register_adapter(taken)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"q": Quant(5), "r": [6]}, None),
        ({"q": Quant(1, 4), "r": []}, "x['q'].bits: expected 8, got 4"),
        ({"q": Quant("s"), "r": [2]}, "x['q'].scale: expected a tensor or a number, got 's'"),
        ({"q": Quant(1), "r": (2,)}, "x['r']: expected a list of 1, got a tuple of 1"),
        ({"q": Quant(1), "r": [2, "s"]}, "x['r'][1]: expected nothing, got 's'"),
        ({"q": Quant(1)}, "x['r']: expected a list of 1, got nothing"),
    ],
)
def test_the_first_difference_names_its_path_and_both_sides(other, message):
    expected = structure({"q": Quant(1), "r": [2]})
    assert difference(expected, structure(other)) == message
    assert (expected == structure(other)) == (message is None)


def test_another_order_of_keys_is_another_structure_whose_leaves_can_be_arranged():
    expected, other = structure({"q": 1, "r": 2}), structure({"r": 2, "q": 1})
    assert expected != other
    assert expected.arrange(other, [2, 1]) == [1, 2]


def test_results_keep_their_order_and_out_is_matched_by_key():
    y, z = object(), object()
    leaves, results = flatten_results({"z": z, "rest": (y, None, "tag")})
    assert (leaves, results.paths) == ([z, y], ("out['z']", "out['rest'][0]"))
    assert list(results.unflatten([1, 2]).items()) == [("z", 1), ("rest", (2, None, "tag"))]

    first, second = spec("f32[m]"), spec("f32[n]")
    assert flatten_out({"rest": [second, None, None], "z": first}, results) == [first, second]
    assert flatten_out({"z": first, "rest": None}, results) == [first, None]
    assert flatten_out(None, results) == [None, None]
    with pytest.raises(ArgumentError, match=r"^out: expected a dict of 2, got a tensor"):
        flatten_out(first, results)
