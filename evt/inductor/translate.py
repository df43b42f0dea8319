"""Turns a region of an ATen graph into a program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from evt.inductor import aten
from evt.inductor.activations import with_activations
from evt.inductor.program import Program, Ref, Step
from evt.inductor.regions import Region
from evt.inductor.scales import BlockScales, block_scales, has_outer_scales, scales_of
from evt.inductor.shapes import Flat, Names
from evt.ir.dims import ONE, ZERO, Dim
from evt.ir.dtypes import DType, f32
from evt.ir.errors import TraceError
from evt.ir.spec import Spec

T = TypeVar("T")


class Translation:
    """`culprit` is the node at which it has raised, if it has."""

    def __init__(self, region: Region, symbols: Mapping[str, Any]) -> None:
        self.region, self.culprit = region, region.products[0]
        self.a, self.rows = aten.gathered_from(self.culprit)
        self.parts = [aten.operands_of(product)[1] for product in region.products]
        found = list(filter(None, map(block_scales, region.products)))
        self.scales = [*(a for a, _ in found[:1]), *(b for _, b in found)]  # a's, and each part's.
        *batch, m, n = aten.value_of(region.products[0]).shape
        self.names = Names(dict(zip("mnl", (m, n, *batch), strict=False)), symbols)
        self._rows = ZERO if batch else self.names.dim(m)

        members = region.members
        self.offsets = aten.arguments_of(self.culprit).get("offs")
        needed = (x for node in members for x in self._sources(node) if x not in members)
        self.tensors = {x: self._flat(x) for x in needed if aten.is_tensor(x)}
        self.results = {x: self._flat(x) for x in region.results}
        self.origins: list[Any] = []  # Of each step.
        self._members, self._steps = members, list[Step]()
        self._refs: dict[Any, Ref] = {}
        self._first_place = len(self.tensors) + 1

    def operands(
        self,
        plain: Callable[[Any], T],
        turned: Callable[[Any], T],
        rows: Callable[[Any], T],
        scales: Callable[[BlockScales, bool], T],
    ) -> list[T]:
        """In the order of a call. `turned` is for weights that are copied to lie along k.

        `scales` is also told whether their axes have to be swapped.
        """
        blocks = (scales(x, x.has_k_first == (place == 0)) for place, x in enumerate(self.scales))
        gathered = map(rows, filter(None, [self.rows]))
        parts = (turned(x) if self._is_turned(x) else plain(x) for x in self.parts)
        offsets = map(plain, filter(None, [self.offsets]))
        return [plain(self.a), *parts, *blocks, *gathered, *offsets]

    def _is_turned(self, part: Any) -> bool:
        """Hopper's tensor cores take only 16-bit types along n."""
        value = aten.value_of(part)
        is_cheap = aten.elements_of(part) <= aten.elements_of(self.region.products[0])
        return bool(is_cheap and value.element_size() != 2 and aten.example(value.stride(-2)) != 1)

    def program(self) -> Program:
        names, first = self.names, self.region.products[0]
        for place, (node, flat) in enumerate(self.tensors.items(), 1):
            self.culprit = node
            ref = self._add("reshape", Ref(place), names.shape(flat.ordered))
            self._refs[node] = self._add("permute", ref, flat.inverse)
        for node in self._members:
            self.culprit = node
            if aten.name_of(node) not in aten.SPLITS:
                self._refs[node] = self._translate(node)
        results = []
        for node, flat in self.results.items():
            self.culprit = node
            ref = self._add("permute", self._refs[node], flat.order)
            results.append(
                (self._add("reshape", ref, names.shape(flat.sizes)), aten.dtype_of(node))
            )
            names.as_arguments(flat.ordered)  # Raises now, if the graph could not reshape it.

        self.culprit = first
        a, *parts = (self._operand(x, x is not self.a) for x in (self.a, *self.parts))
        rows = self.rows and Spec.dense(aten.dtype_of(self.rows), (self._rows,))
        specs = [
            Spec.dense(aten.dtype_of(x), names.shape(y.sizes)) for x, y in self.tensors.items()
        ]
        return Program(
            a,
            tuple(parts),
            lines=tuple(x.lines for x in self.scales),
            rows=rows,
            is_grouped=self.offsets is not None,
            fast_accum=bool(aten.arguments_of(first).get("use_fast_accum") and not self.scales),
            tensors=tuple(specs),
            words=tuple(names.words),
            steps=with_activations(self._steps, self._first_place),
            results=tuple(results),
        )

    def _sources(self, node: Any) -> list[Any]:
        if node not in self.region.products:
            return list(node.all_input_nodes)
        named = aten.arguments_of(node)
        added = named.get("input") if aten.name_of(node) == "addmm" else named.get("bias")
        return [x for x in (added, *([] if self.scales else scales_of(node))) if x is not None]

    def _flat(self, node: Any) -> Flat:
        return Flat.of(aten.value_of(node), self._rows, self.names)

    def _operand(self, node: Any, is_b: bool) -> Spec:
        *batch, rows, columns = aten.value_of(node).shape
        is_source, k = self.rows and not is_b, Dim.of("k")
        own = Dim.of("source") if is_source else self.names.dim(columns if is_b else rows)
        groups = self.names.shape(batch) if self.offsets is None else [Dim.of("l")] * len(batch)
        return Spec.dense(aten.dtype_of(node), (*groups, *((k, own) if is_b else (own, k))))

    def _add(self, op: str, *args: Any, dtype: DType | None = None, **kwargs: Any) -> Ref:
        self._steps.append(Step(op, args, kwargs, dtype or aten.dtype_of(self.culprit)))
        self.origins.append(self.culprit)
        return Ref(self._first_place + len(self._steps) - 1)

    def _ref(self, argument: Any) -> Any:
        def ref(node: Any) -> Ref:
            if node not in self._refs:
                raise TraceError("a size that varies is used as a number")
            return self._refs[node]

        found = torch.fx.map_arg(argument, ref)
        return list(found) if isinstance(found, list) else found

    def _translate(self, node: Any) -> Ref:
        name, shape = aten.name_of(node), self.names.shape(aten.value_of(node).shape)
        if node in self.region.products:
            return self._product(node)
        if name in aten.CONSTANTS:
            number = self._ref(node.args[name == "full"])
            return self._add("expand", self._add("cast", number, aten.dtype_of(node)), shape)
        if name == "getitem":
            split, place = node.args
            axis = aten.arguments_of(split)["dim"] % len(shape)
            start = sum((self.names.dim(x.shape[axis]) for x in aten.value_of(split)[:place]), ZERO)
            return self._add("window", self._ref(split.args[0]), axis, start, shape[axis])
        source = self._ref(node.args[0])
        if name in ("slice", "select"):
            return self._slice(node, source, shape)
        if name in aten.RESHAPES or name in ("expand", "clone"):
            return self._add("expand" if name == "expand" else "reshape", source, shape)
        if name == "convert_element_type":
            return self._add("cast", source, aten.dtype_of(node))
        # A sum's `dtype` is left to its result, and an empty list of axes means all.
        options = {key: x for key, x in node.kwargs.items() if key != "dtype"}
        args = [None if x == [] else x for x in map(self._ref, node.args)]
        return self._add(name, *args, **{key: self._ref(x) for key, x in options.items()})

    def _slice(self, node: Any, source: Ref, shape: Sequence[Dim]) -> Ref:
        named, whole = aten.arguments_of(node), aten.value_of(node.args[0]).shape
        axis, is_select = named["dim"] % len(whole), "index" in named
        given = named["index"] if is_select else named["start"] or 0
        first = aten.value_of(given) if isinstance(given, torch.fx.Node) else given
        if abs(aten.example(first)) > aten.example(whole[axis]):
            raise TraceError("a slice starts outside its tensor")
        start = self.names.dim(first) + (
            self.names.dim(whole[axis]) if aten.example(first) < 0 else ZERO
        )
        length, step = (ONE, 1) if is_select else (shape[axis], self._ref(named["step"]))
        return self._add("reshape", self._add("window", source, axis, start, length, step), shape)

    def _product(self, node: Any) -> Ref:
        named, products = aten.arguments_of(node), self.region.products
        widths = [self.names.dim(aten.value_of(x).shape[-1]) for x in products]
        place, axis = products.index(node), aten.value_of(node).ndim - 1
        ref = self._add("window", Ref(0), axis, sum(widths[:place], ZERO), widths[place])
        if aten.name_of(node) == "addmm":
            if named["beta"] == 0:
                raise TraceError("it ignores its first argument")
            ref = ref if named["alpha"] == 1 else self._add("mul", ref, self._ref(named["alpha"]))
            return self._add("add", ref, self._ref(named["input"]), alpha=self._ref(named["beta"]))
        if aten.name_of(node) in aten.SCALED and aten.dtype_of(node).size == 1:
            raise TraceError("its result has 8 bits")
        if aten.name_of(node) in aten.SCALED and not self.scales:
            if not has_outer_scales(node):
                raise TraceError("its scales are not f32, for blocks of 128 or for whole rows")
            for scale in reversed(scales_of(node)):
                ref = self._add("mul", ref, self._ref(scale), dtype=f32)
        return ref if named.get("bias") is None else self._add("add", ref, self._ref(named["bias"]))
