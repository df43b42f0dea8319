"""`.lower`, `.reference`, options and `Kernel`: all that needs no GPU."""

import copy
import functools
import inspect
import os
import pickle
import subprocess
import sys
import traceback

import numpy as np
import pytest

import evt
from evt.runtime import driver

A, B, BIAS = evt.spec("f16[m,k]"), evt.spec("f16[n,k].T"), evt.spec("f16[n]")


def whole(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


@evt.epilogue
def linear(acc, bias, alpha=2.0):
    """Scale, then shift."""
    y = alpha * acc + bias
    return {"y": y, "top": y.amax(axis=0)}


def test_importing_evt_imports_no_framework():
    heavy = "torch", "jax", "cupy", "cuda", "networkx", "jinja2"
    script = f"import sys, evt; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_public_names_are_those_listed():
    public = (name for name, x in vars(evt).items() if name[0] != "_" and not inspect.ismodule(x))
    assert set(public) == set(evt.__all__)


def test_both_references_give_numpy_in_the_returned_structure():
    a, b, bias = whole(5, 8), whole(8, 16), whole(16)
    for evaluate in (linear.reference, linear.lower(A, B, BIAS).reference):
        result = evaluate(a, b, bias, alpha=3)
        assert (result["y"].dtype, result["top"].dtype) == (np.float16, np.float32)
        np.testing.assert_array_equal(result["y"], 3 * a @ b + bias)
        np.testing.assert_array_equal(result["top"], (3 * a @ b + bias).max(0))


def test_an_epilogue_passes_for_its_function():
    assert (linear.__name__, linear.__doc__) == ("linear", "Scale, then shift.")
    assert list(inspect.signature(linear).parameters) == ["acc", "bias", "alpha"]
    assert pickle.loads(pickle.dumps(linear)) is linear
    assert copy.deepcopy(linear.options(name="other")).lower(A, B, BIAS).name == "other"


def test_options_do_not_mix_with_arguments():
    fused = evt.epilogue(target="sm80")(lambda acc, target, a, b: acc * target + a - b)
    a, b = whole(5, 8), whole(8, 16)
    np.testing.assert_array_equal(fused.reference(a, b, target=2, a=3, b=1), 2 * a @ b + 2)
    assert "sm80" in repr(fused.lower(A, B, target=2, a=3, b=1))


def test_options_add_up_and_leave_the_original_alone():
    changed = linear.options(name="projection").options(out_dtype=np.float32)
    assert changed.reference(whole(5, 8), whole(8, 16), 1.0)["y"].dtype == np.float32
    assert changed.lower(A, B, BIAS).name == "projection"
    assert linear.lower(A, B, BIAS).name == "linear"
    assert linear.options(target="SM_80") is linear.options(target=80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fastmath": False}, "did you mean `fast_math`"),
        ({"zzz": 1}, "the options are target"),
        ({"tf32": "no"}, "must be True or False"),
        ({"passes": [print]}, "evt.Pass"),
        ({"target": "sm70"}, "no target"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(evt.Error, match=message):
        evt.epilogue(**options)


def test_own_passes_run_and_are_dumped():
    names = []
    own = evt.Pass("own", lambda graph, target: graph, after="simplify", before="form_fma")
    linear.options(passes=[own], dump=lambda name, graph: names.append(name)).lower(A, B, BIAS)
    assert names[names.index("simplify") + 1] == "own"


def test_the_source_quotes_the_function_where_there_is_one():
    assert "y = alpha * acc + bias" in linear.lower(A, B, BIAS).source
    assert __file__ not in linear.lower(A, B, BIAS).source
    typed_in = evt.epilogue(eval("lambda acc: acc + 1"))
    assert "_launch" in typed_in.lower(A, B).header
    assert evt.epilogue(functools.partial(linear.__wrapped__)).lower(A, B, BIAS).name == "linear"


def test_arrays_lower_like_the_specs_that_describe_them():
    fused = linear.options(config=linear.lower(A, B, BIAS).config)
    from_arrays = fused.lower(whole(3, 64), whole(32, 64).T, whole(32))
    assert from_arrays.source == fused.lower(A, B, BIAS).source


def test_out_gives_the_layouts_of_results():
    fused = evt.epilogue(lambda acc: acc)
    assert fused.lower(A, B, out=evt.spec("f16[n,m].T")).header != fused.lower(A, B).header
    with pytest.raises(evt.Error, match=r"`out` is f32.*\.to\(evt\.f32\).*out_dtype"):
        fused.lower(A, B, out=evt.spec("f32[m,n]"))


def test_a_weight_of_any_n_gives_a_result_of_any_n():
    fused, b = evt.epilogue(lambda acc: acc), evt.spec("f16[k,n]", align=1)
    assert fused.lower(A, b).source == fused.lower(A, b, out=evt.spec("f16[m,n]", align=1)).source


def test_saving_again_touches_only_what_changed(tmp_path):
    kernel, folder = linear.lower(A, B, BIAS), tmp_path / "new" / "folder"
    source = kernel.save(folder)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert (
        source.read_text() == kernel.source and (folder / "linear.h").read_text() == kernel.header
    )
    assert {path.name for path in folder.iterdir()} == {"evt", "linear.cu", "linear.h"}
    source.write_text("edited")
    for path in files:
        os.utime(path, (0, 0))
    kernel.save(str(folder))
    assert [path for path in files if path.stat().st_mtime] == [source]
    with pytest.raises(evt.Error, match="cannot save"):
        kernel.save(source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((whole(16, dtype=np.float32), 1), "`bias` is f32"),
        ((whole(15), 1), r"`bias` has shape \[15\], but must be \[n\], where n = 16"),
        ((1.0, 1), "`bias` must be a tensor"),
        ((None, 1), "`bias` is None"),
        (((whole(16),), 1), "bias: expected a tensor or a number, got a tuple"),
        ((whole(16), 1.5), "`count` is 1.5, which is not i32"),
        ((whole(16), 2**31), "`count` is 2147483648, which is not i32"),
        ((whole(16), whole(1)), "`count` must be a Python number"),
    ],
)
def test_a_kernel_names_the_argument_that_does_not_fit(arguments, message):
    fused = evt.epilogue(lambda acc, bias, count: acc + bias + count // 2)
    with pytest.raises(evt.Error, match=message):
        fused.lower(A, B, BIAS, 1).reference(whole(5, 8), whole(8, 16), *arguments)


def test_a_kernel_checks_its_guards():
    kernel = evt.epilogue(lambda acc: acc.unflatten(-1, (-1, 8))).lower(A, B)
    with pytest.raises(evt.Error, match="n must be a multiple of 8, where n = 12"):
        kernel.reference(whole(5, 8), whole(8, 12))


@pytest.mark.parametrize(
    ("problem", "advice"), [(None, "move it to one"), ("there is no driver", "there is no driver")]
)
def test_a_call_on_the_host_says_what_is_missing_and_what_works(monkeypatch, problem, advice):
    monkeypatch.setattr(driver, "why_no_gpu", lambda: problem)
    with pytest.raises(evt.Error, match=rf"`a` is not on a GPU.*{advice}.*\.reference"):
        linear(whole(5, 8), whole(8, 16), whole(16))


@pytest.mark.parametrize(("out", "message"), [(A, "is a spec"), (whole(3, 16), "has shape")])
def test_a_reference_checks_out_as_a_call_does(out, message):
    with pytest.raises(evt.Error, match=f"`out` {message}"):
        evt.epilogue(lambda acc: acc).reference(whole(5, 8), whole(8, 16), out=out)


def test_the_text_of_a_spec_is_no_spec():
    with pytest.raises(evt.Error, match=r"evt\.spec\('f16\[m,k\]'\)"):
        linear.lower("f16[m,k]", B, whole(16))


def test_the_result_of_max_along_a_dim_can_be_returned():
    a, b = whole(5, 8), whole(8, 16)
    largest = evt.epilogue(lambda acc: acc.max(dim=1)).reference(a, b)
    np.testing.assert_array_equal(largest.values, (a @ b).max(1))
    np.testing.assert_array_equal(largest.indices, (a @ b).argmax(1))


def test_an_error_shows_and_travels_under_its_public_name():
    with pytest.raises(evt.Error) as caught:
        evt.epilogue(lambda acc: max(acc, 0)).lower(A, B)
    assert traceback.format_exception_only(caught.value)[0].startswith(f"evt.Error: {__file__}:")
    received = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(received, evt.Error) and str(received) == str(caught.value)


def test_class_methods_and_objects_without_a_dict():
    class Scaler:
        __slots__ = ()
        gain = 3

        @evt.epilogue
        def own(self, acc):
            return acc * self.gain

        @evt.epilogue
        @classmethod
        def shared(cls, acc):
            return acc + cls.gain

    a, b = whole(5, 8), whole(8, 16)
    np.testing.assert_array_equal(Scaler().own.reference(a, b), 3 * a @ b)
    np.testing.assert_array_equal(Scaler.shared.reference(a, b), a @ b + 3)
