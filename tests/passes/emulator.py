"""Runs a lowered graph with its loads and stores done as the C++ nodes do them.

Those move whole runs and boxes, reach past the edge of the product, and compute their coordinates
from C text. The plain evaluator sees none of that.
"""

from types import SimpleNamespace

import numpy as np

from evt.backend import cpp
from evt.ir import nodes
from evt.ir.binding import bind_sizes
from evt.ir.dtypes import convert
from evt.ir.evaluate import _ElementForm
from evt.ir.nodes import Access
from evt.ir.tiling import (
    box_of,
    direct_width,
    least_subtile_columns,
    plain_axes,
    stretch_of,
    vector_length,
)


class CInteger(np.ndarray):
    """Integers whose `/` and `%` truncate."""

    def __mod__(self, other):
        return np.fmod(self, other)

    def __rmod__(self, other):
        return np.fmod(other, self)

    def __truediv__(self, other):
        return (self - self % other) // other

    def __rtruediv__(self, other):
        return (other - other % self) // self


def evaluate_c(text, variables, sizes):
    def integers(values):
        return {
            name: np.atleast_1d(x).astype(np.int64).view(CInteger) for name, x in values.items()
        }

    names = {"floordiv": np.floor_divide, "mod": np.mod, "size": SimpleNamespace(**integers(sizes))}
    python = text.replace("LL", "").replace("evt::", "").replace("<int64_t>", "")
    return np.asarray(eval(python, names | integers(variables)))


def emulate(graph, a, b, arguments, subtile_rows=64):
    sizes = bind_sizes(graph, list(map(np.shape, (a, b, *arguments))))
    with np.errstate(all="ignore"):
        emulator = _Emulator(graph, (a, b, *arguments), sizes, ())
        emulator.subtile_rows = subtile_rows
        return emulator.run()


class _Emulator(_ElementForm):
    def visit(self, node, operands):
        action = node.action
        if not isinstance(action, nodes.Load | nodes.Store) or node not in self.graph.gemm_nodes:
            return super().visit(node, operands)
        is_store = isinstance(action, nodes.Store)
        tensor = self.results[action.result] if is_store else self.arguments[action.argument]
        batch, rows, columns = self.product.shape
        subtile = (self.subtile_rows, least_subtile_columns(self.graph))
        extents = (x + -x % unit for x, unit in zip((rows, columns), subtile, strict=True))
        l, m, n = np.indices((batch, *extents))
        in_product = (m < rows) & (n < columns)
        if self.graph.product.grouped:
            l = np.pad(self.groups, (0, m.shape[1] - rows))[m]

        if action.access is Access.DIRECT:
            where, moves = self._direct(action, l, m, n, operands[is_store:])
        elif action.access is Access.BOX:
            where, moves = self._box(action, l, m, n, tensor.shape, subtile)
        elif action.access is Access.ROWS:
            where, moves = self._rows(action, l, m, n, operands[is_store:], tensor.shape, subtile)
        elif action.access in (Access.ROW, Access.COLUMN) and not plain_axes(action.view):
            # SM90's own node reads a vector through any view, one element at a time.
            where, moves = self._place(action.view, l=l, m=m, n=n)
        else:
            where, moves = self._plain(action, l, m, n)
        if self.graph.product.grouped:  # The rows past the last offset have no tile.
            moves = moves & ((m < self.written_rows) | (m >= rows) & (self.written_rows > 0))
        where = tuple(np.broadcast_to(x, moves.shape)[moves] for x in where)
        for coordinates, extent in zip(where, tensor.shape, strict=True):
            assert ((coordinates >= 0) & (coordinates < extent)).all(), (
                f"{action} leaves its tensor"
            )

        if not is_store:
            loaded = np.zeros(moves.shape, tensor.dtype)
            loaded[moves] = tensor[where]
            return loaded[:, :rows, :columns]
        assert in_product[moves].all(), f"{action} writes from beyond the product's edge"
        values = convert(self._spread(operands[0], None)[moves[:, :rows, :columns]], node.dtype)
        if values.size:
            tensor[where] = values if where else values[0]
        return None

    def _place(self, view, **variables):
        def value(text):
            return evaluate_c(text, variables, self.sizes)

        inside = (variables["m"] < self.product.shape[1]) & (variables["n"] < self.product.shape[2])
        for index, limit in view.bounds:
            position = value(cpp.index(index, "size"))
            inside &= (position < value(cpp.size(limit, "size"))) & (
                index.is_nonnegative or position >= 0
            )
        return [value(cpp.index(index, "size")) for index in view.coordinates], inside

    def _look_up(self, view, l, m, n, lookups):
        batch, rows, columns = self.product.shape
        held = (np.minimum(l, batch - 1), np.minimum(m, rows - 1), np.minimum(n, columns - 1))
        indices = {f"i{j}": self._spread(x, None)[held] for j, x in enumerate(lookups)}
        return self._place(view, l=l, m=m, n=n, **indices)

    def _rows(self, action, l, m, n, lookups, shape, subtile):
        axis, column = self.graph.spec_of(action).unit_axis, n % subtile[1]
        width, step, vector = stretch_of(self.graph, action)
        where, moves = self._look_up(action.view, l, m, n - column, lookups)
        assert not (where[axis] % vector * moves).any(), f"{action} is misaligned"
        where[axis] = where[axis] + column // width * step
        moves = moves & (where[axis] < shape[axis]) & (n - n % width < self.product.shape[2])
        return where, moves & (n % width == 0) if isinstance(action, nodes.Store) else moves

    def _direct(self, action, l, m, n, lookups):
        spec, is_store = self.graph.spec_of(action), isinstance(action, nodes.Store)
        width = direct_width(action)
        vector = vector_length(action.view, spec)
        first = n - n % (vector * width)
        where, moves = self._look_up(action.view, l, m, first, lookups)
        if vector > 1:
            assert not (where[spec.unit_axis] % vector)[moves].any(), f"{action} is misaligned"
            where[spec.unit_axis] = where[spec.unit_axis] + n - first
        return where, moves & (n % width == 0) if is_store else moves

    def _box(self, action, l, m, n, shape, subtile):
        spec, box = self.graph.spec_of(action), box_of(self.graph, action)
        row, column = m % subtile[0], n % subtile[1]
        where, moves = self._place(box.corner, l=l, m=m - row, n=n - column)
        assert not (where[spec.unit_axis] * spec.dtype.size % 16 * moves).any()
        where[box.row_axis] = where[box.row_axis] + row
        where[spec.unit_axis] = where[spec.unit_axis] + column // box.width
        for coordinates, extent in zip(where, shape, strict=True):
            moves = moves & (coordinates >= 0) & (coordinates < extent)
        return where, moves & (n % box.width == 0) if isinstance(action, nodes.Store) else moves

    def _plain(self, action, l, m, n):
        """CUTLASS's nodes clip at the product's edge, but on SM80 only between whole runs."""
        spec, axes = self.graph.spec_of(action), plain_axes(action.view)
        points = dict(zip("lmn", (l, m, n), strict=True))
        where = [0] * len(spec.shape)
        for name, axis in axes.items():
            where[axis] = points[name]
        in_runs = action.access is Access.TILE and axes["n"] == spec.unit_axis
        first = n - n % min(spec.alignment, 8) if in_runs else n
        return where, (m < self.product.shape[1]) & (first < self.product.shape[2])
