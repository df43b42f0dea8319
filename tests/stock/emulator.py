"""Runs the text of a stock header on the host, doing what CUTLASS's source says that its nodes do.

It reads the types, the arguments and the checks from the text, and compiles only the functors.
"""

import ctypes
import re
import subprocess
import tempfile
from functools import cache, reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from evt.api.kernel import plan_of
from evt.ir.dtypes import DTYPES, Kind, convert
from tests.cases.case import laid_out

TYPES = {dtype.cpp: dtype for dtype in DTYPES if dtype.kind is not Kind.BOOL}
COMBINE = {
    "cutlass::plus": np.add,
    "cutlass::atomic_add": np.add,
    "cutlass::multiplies": np.multiply,
    "cutlass::maximum_with_nan_propagation": np.maximum,
    "cutlass::atomic_maximum": np.maximum,
    "cutlass::minimum_with_nan_propagation": np.minimum,
}


def split(text):
    """At the commas outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "<({") - (character in ">)}")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def converted(values, element):
    """As `NumericArrayConverter`, which rounds a float to the nearest integer."""
    is_rounded = TYPES[element].kind is Kind.INTEGER and values.dtype.kind not in "biu"
    return convert(np.rint(values.astype(np.float64)) if is_rounded else values, TYPES[element])


class Pointer(SimpleNamespace):
    def __int__(self):
        return self.array.ctypes.data


@cache
def compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17 -ffp-contract=off -Wall -Werror -shared -fPIC -x c++ - -o"
        path = Path(folder) / "functors.so"
        subprocess.run(["g++", *flags.split(), path], input=source.encode(), check=True)
        return ctypes.CDLL(str(path))


class Header:
    def __init__(self, text):
        self.text = re.sub(r"/\*.*?\*/|^ *//.*", "", text, flags=re.MULTILINE)
        found = re.findall(r"using (\w+) = (.*?);", self.text, re.DOTALL)
        self.aliases = {name: " ".join(value.split()) for name, value in found}

    def complaint(self, args):
        """What `check` returns."""
        self.args = args
        checks = re.findall(r'if \(!\((.*)\)\)\s+return "(.*)";', self.text)
        return next((message for holds, message in checks if not self.value(holds)), None)

    def run(self, args, product):
        assert self.complaint(args) is None
        self.product = product
        for pointer, value, count in re.findall(
            r"fill_workspace<\w+>\((.*), (.*), (.*), s", self.text
        ):
            memory = self.value(pointer).array
            assert self.value(count) == memory.size
            memory[...] = self.value(value)
        (arguments,) = re.findall(r"tree_arguments\(\[\[.*?return (.*?);", self.text, re.DOTALL)
        result = self.visit("Tree", arguments)
        if self.aliases.get("ElementD", "void") != "void":
            assert result.dtype == TYPES[self.aliases["ElementD"]].numpy
            self.collective("D")[...] = result
        elif "ElementD" in self.aliases:
            assert result.dtype == product.dtype

    def value(self, text):
        if choice := re.fullmatch(r"(.*) \? (.*) : (.*)", text):
            return self.value(choice[2 if self.value(choice[1]) else 3])
        for pattern, python in {
            r"(static|const)_cast<.*?>|cutlass::\w+|LL": "",
            r"(?<=\d)f\b": "",
            r"\w+_t\(": "int(",
            "&&": "and",
            r"\|\|": "or",
            "ops::": "",
        }.items():
            text = re.sub(pattern, python, text)
        names = {"args": self.args, "nullptr": None, "kInf": np.inf, "INT32_MAX": 2**31 - 1}
        return eval(text, names | {"int": lambda x: int(x or 0)})

    def parsed(self, name):
        """A type's template, without its namespace or its family, and its parameters."""
        while name in self.aliases:
            name = self.aliases[name]
        template, _, rest = name.partition("<")
        return re.sub(r"^\w+::(Sm[89]0|Visitor)?", "", template), split(rest[:-1])

    def visit(self, name, arguments, inputs=()):
        template, parameters = self.parsed(name)
        items = split(arguments[1:-1])
        if template == "EVT":
            assert not inputs, "a tree takes no edges"
            pairs = zip(parameters[1:], items[:-1], strict=True)
            return self.visit(parameters[0], items[-1], [self.visit(*pair) for pair in pairs])
        if template == "TopologicalVisitor":
            shared, edges, *steps = parameters
            assert len(steps) > 2, "CUTLASS's does not compile with fewer"
            values = []
            for step, item, sources in zip(steps, items, self.parsed(edges)[1], strict=True):
                last = self.visit(step, item, [values[int(x)] for x in self.parsed(sources)[1]])
                values.append(converted(last, shared))
            return last
        if arguments != "{}":
            assert f"typename {name}::Arguments {arguments}{{}};" in self.text
        members = re.findall(rf" {re.escape(arguments)}\.([a-z_]+|d)\S* = (.*);", self.text)
        return self.node(template, parameters, dict(members), inputs)

    def node(self, template, parameters, members, inputs):
        if template == "AccFetch":
            return self.product
        if template == "SrcFetch":
            return self.collective("C")
        if template == "Compute":
            function, output, compute, _ = parameters
            return converted(self.call(function, compute, inputs), self.aliases.get(output, output))

        element = next(x for x in parameters if x in TYPES)
        layout = next((x for x in parameters if "Stride" in x), "cute::Stride<_0, _0, _0>")
        (pointer,) = [self.value(x) for key, x in members.items() if "ptr" in key] or [None]
        if pointer is None:
            assert template == "ScalarBroadcast" or "true" in parameters, "it would read null"
            default = self.value(members.get("scalars") or members["null_default"])
            return np.broadcast_to(convert(default, TYPES[element]), self.product.shape)
        memory = self.memory(pointer, element, layout, members.get("d", "{{}, {}, {}}"), template)
        if not inputs:
            return memory
        (values,) = inputs
        if "Store" in template:
            memory[...] = converted(values, element)
        else:
            self.reduce(
                template, parameters, self.value(members["reduction_identity"]), values, memory
            )
        return values

    def reduce(self, template, parameters, identity, values, memory):
        first, *_, last = (x for x in parameters if x in COMBINE)
        element, compute = (x for x in parameters if x in TYPES)
        axes = tuple(axis for axis, stride in enumerate(memory.strides) if not stride)
        wide = converted(values, compute).astype(np.float64)
        total = COMBINE[first].reduce(wide, axes, keepdims=True, initial=identity)
        if "ThreadMap" in parameters:
            lanes = 32 if template == "ScalarReduction" else 1
            total = reduce(COMBINE[last], [total] * lanes, memory)
        memory[...] = converted(total, element)

    def memory(self, pointer, element, layout, strides, template="Tma"):
        """The tensor over (l, m, n)."""
        pairs = zip(self.parsed(layout)[1], split(strides[1:-1]), strict=True)
        m, n, l = (int(kind[1] if kind[0] == "_" else self.value(x)) for kind, x in pairs)
        array = pointer.array.view(TYPES[element].numpy)
        last = np.dot((l, m, n), np.array(self.product.shape) - 1)
        assert last < array.size, f"{template} leaves its tensor"
        if template.startswith("Tma"):
            assert all(x == 1 or x * array.itemsize % 16 == 0 for x in (l, m, n))
        return as_strided(array, self.product.shape, [x * array.itemsize for x in (l, m, n)])

    def collective(self, letter):
        (items,) = re.findall(r"return \{tree_arguments\(args\),(.*?)\};", self.text, re.DOTALL)
        pointer, strides = split(items)["CD".index(letter) * 2 :][:2]
        element = self.aliases[f"Element{letter}"]
        return self.memory(self.value(pointer), element, f"Stride{letter}", strides)

    def call(self, function, compute, inputs):
        inputs = np.array([converted(x, compute) for x in inputs])
        if function.endswith("Identity"):
            return inputs[0]
        if function in COMBINE:
            return COMBINE[function](*inputs)
        output = np.empty_like(inputs[0])
        addresses = (ctypes.c_void_p(x.ctypes.data) for x in (inputs, output))
        self.functors()[re.search(r"math::(\w+)", function)[1]](*addresses, output.size)
        return output

    def functors(self):
        scopes = re.findall(
            r"^namespace (ops|math) \{(.*?)^\}  // namespace \1", self.text, re.S | re.M
        )
        lines = ["#include <math.h>", "#include <stdint.h>", "#include <string.h>"]
        lines += [
            "#define CUTLASS_HOST_DEVICE inline",
            *(f"namespace {x} {{{y}}}" for x, y in scopes),
        ]
        for name, compute in re.findall(r"Each<math::(\w+)>::Function,\s+\w+,\s+(\w+)", self.text):
            (declared,) = re.findall(
                rf"struct {name} {{\n.*?operator\(\)\((.*?)\)", self.text, re.S
            )
            inputs = ", ".join(f"x[{j} * count + i]" for j in range(len(split(declared))))
            lines.append(
                f'extern "C" void {name}({compute}* x, {compute}* y, int count) '
                f"{{ for (int i = 0; i < count; ++i) y[i] = math::{name}{{}}({inputs}); }}"
            )
        return compiled("\n".join(lines))


def struct_of(kernel, inputs, sizes):
    """The C struct for these arrays, and the results that it points to, which are poisoned."""
    plan = plan_of(kernel)
    results = [
        laid_out(np.full([x.evaluate(sizes) for x in spec.shape], 77, spec.dtype.numpy), spec)
        for spec in (result.spec for result in plan.graph.results)
    ]
    values = inputs | {x.name: y for x, y in zip(plan.graph.results, results, strict=True)}
    args = SimpleNamespace(**sizes)
    for port in plan.interface.ports:
        value = values[port.parameter.name]
        is_array = isinstance(value, np.ndarray)
        setattr(args, port.member.name, Pointer(array=value) if is_array else value)
        for axis, member in enumerate(port.strides):
            is_long = is_array and value.ndim == len(port.strides) and value.shape[axis] > 1
            if member:
                setattr(args, member.name, value.strides[axis] // value.itemsize if is_long else 0)
    return args, results


def emulate(text, kernel, inputs, sizes):
    args, results = struct_of(kernel, inputs, sizes)
    product = inputs["a"].astype(np.float64) @ inputs["b"].astype(np.float64)
    product = product.reshape(-1, *product.shape[-2:])
    with np.errstate(all="ignore"):
        Header(text).run(args, convert(product, plan_of(kernel).graph.product.accumulator))
    return results
