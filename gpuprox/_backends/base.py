"""The contract between a backend and all the code above it."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple, Protocol

from gpuprox._backends.job import Job, Rows
from gpuprox._backends.operands import Lookup, Positions
from gpuprox._compiler.loops import Jobs, Loop
from gpuprox._compiler.ops import UnsupportedOperationError
from gpuprox._compiler.reductions import Pairs, Reduction, TopK
from gpuprox._inputs.limits import UNCHECKED_BYTES, Limits, Share
from gpuprox._types import Array, DType, Namespace, widest_float


class TreeTuning(NamedTuple):
    """The shape of a backend's k-d trees, and their costs. A term is one instruction for one pair."""

    leaf_rows: int
    subtree_rows: int
    """The rows that are ordered together, while they stay in the cache."""
    min_ordered_rows: int
    """The fewest on each side, for which queries are put in the order of a tree of their own."""
    min_terms: float
    """The least work of a scan for which even a tree that is already built is quicker."""
    build_terms: float
    """The terms that take as long as building any tree."""
    build_terms_per_row: float
    reading_cost: float
    """Of fetching a row of y in a scan, as a multiple of a pair. Few queries cannot share it."""
    entry_terms: float
    """Of each row that enters a query's list in a scan. A tree finds the nearest first, and so has few of these."""
    pair_cost: float
    """Of a pair in a leaf that a query must visit, as a multiple of a pair in the plain kernel."""


class Tuning(NamedTuple):
    """The sizes at which one way of computing overtakes another. Code above a backend chooses by these alone."""

    block_numbers: float
    """Numbers in a block of rows, for array code whose result depends on where the blocks are cut."""
    max_block_bytes: float = math.inf
    """Temporaries beyond this leave the cache, however much `memory` allows."""
    bytes_per_neighbour: int = 0
    """The workspace that `Nearest` needs, for each place in its lists."""
    min_guessed_k: float = math.inf
    """The least k for which a search within radii guessed from a sample is quicker than keeping the k nearest."""
    trees: TreeTuning | None = None
    """None unless it searches through k-d trees."""
    reads_values_freely: bool = False
    """Whether the host can read a value without waiting for a device."""
    screened_widths: range = range(0)
    """The widths for which screening by 8-bit copies speeds up a search."""
    min_screened_terms: float = 0
    """The least work, as pairs times columns, for which it does."""
    min_screened_queries: int = 48
    """The fewest queries that pay for making the copy of y."""
    screened_pair_cost: float = 1 / 3
    """The time to screen a pair, as a share of the time to measure it."""
    y_byte_offset: int = 0
    """128 if "byte_dot" reads the bytes of y as unsigned, so that this must be added to them."""
    max_x_byte: int = 127
    """The largest size of a byte of x for which "byte_dot" is exact."""
    max_unsampled_queries: int = 16
    """The most queries for which a round of screening starts with no sample of how many pairs would survive it."""
    sliced_widths: range = range(0)
    """The widths for which products of 8-bit slices speed up a float32 matrix."""
    min_sliced_terms: float = 0
    """The least work, as pairs times columns, for which they do."""
    min_sliced_rows: int = 0
    """The fewest rows on each side for which they do."""
    max_kernel_product_width: int = 0
    """The longest dot product for which our kernel is quicker than the library's matrix product."""
    max_cached_product_columns: int = 0
    """The most columns whose products are quickest a block of rows at a time, on our threads and in the cache."""
    max_kernel_projection_axes: int = 0
    """The most axes for which a kernel that centres as it projects is quicker than centring and a matrix product."""
    fuses_elementwise: bool = False
    """Whether `elementwise` and `column_sums` take one pass and no temporaries, so that whole arrays beat blocks."""
    has_float32_column_products: bool = False
    """Whether `column_products` keeps the tolerance of float32, for any number of rows, without widening."""
    ranks_by_table: bool = False
    """Whether marking integers in a table ranks them more quickly than sorting. It needs NumPy's indexing."""
    max_popcount_cells: int = 0
    """The largest joint table of labels for which counting common bits is quicker than counting samples."""
    min_popcount_pairs: int = 0
    """The fewest pairs of columns for which it is."""
    max_joint_table_cells: int = 0
    """The largest joint table of labels that `joint_count_sums` takes."""
    max_histogram_pairs: int = 0
    """The most pairs of columns that are quickest counted one by one. It needs `xp.bincount`."""
    min_counted_pairs: float = math.inf
    """The fewest pairs of columns for which a loop counts joint labels more quickly than sorting does."""
    loop_workers: int = 1
    """About how many jobs of a loop it takes to fill the device."""
    min_spread_work: float = math.inf
    """The least work, in additions, for which one job of a loop is worth spreading over many workers."""
    max_unspread_work: float = math.inf
    """The most work that one worker is given, even when there are jobs for them all."""


HOST_TUNING = Tuning(block_numbers=2**18, max_block_bytes=2**25)
GPU_TUNING = Tuning(block_numbers=2**22)


class LoopRunner(Protocol):
    def __call__(self, loop: Loop, jobs: Jobs, scratch_size: int, arguments: Sequence[Any], limits: Limits) -> Array:
        """Run a loop (see `_compiler/loops.py`) over numbered jobs, or a table of jobs whose last column is their work.

        Each worker has `scratch_size` 64-bit integers, at first zero. Returns the scratch of one worker.
        """


class JointCounter(Protocol):
    def __call__(self, x: Array, y: Array, x_levels: int, y_levels: int, room: float) -> Array:
        """Σ c·log c over the joint counts of each row of codes in x with each in y. A code of −1 is not counted.

        Its temporaries keep to `room` bytes.
        """


class NanWatch:
    """Runs programs on single rows, and says afterwards whether any gave NaN, as a statistic or in a first column."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._saw_nan = False

    def map_rows(self, job: Job) -> Rows:
        xp = self._backend.xp
        rows = self._backend.map_rows(job)
        given = rows.values if job.program.outputs[0].per_column else rows.stats
        self._saw_nan |= bool(xp.any(xp.isnan(given[..., 0])))
        return rows

    def saw_nan(self) -> bool:
        return self._saw_nan


class Backend(Protocol):
    """Runs jobs on the arrays of one library and device. It owns no data, and serves any number of calls at once.

    A backend subclasses this and implements the abstract methods. The others have defaults.
    """

    xp: Namespace
    device: Any
    index_dtype: DType
    run_loop: LoopRunner | None = None
    """None unless it compiles irregular loops."""
    joint_count_sums: JointCounter | None = None
    """None unless its tuning has `max_joint_table_cells`."""
    can_read_values: bool = True
    """False under `jit`. Most code needs only `is_true` and `may_be_true`."""
    needs_gradients: bool = False
    skips_nan_pairs: bool = False
    """Whether its gradients leave out the pairs that are NaN, so that programs need not guard against missing rows."""

    def __hash__(self) -> int:
        return id(self)

    @property
    @abstractmethod
    def tuning(self) -> Tuning: ...

    # Programs.

    @abstractmethod
    def supports(self, op: str) -> bool:
        """Whether programs may use an operation of `_compiler/ops.py`. One that it lacks raises."""

    @abstractmethod
    def run[Result](self, job: Job, reduction: Reduction[Result]) -> Result:
        """Run the program on the pairs of the job, and keep what the reduction asks for."""

    @abstractmethod
    def map_rows(self, job: Job) -> Rows:
        """Run the program on each row of x. An output per column gives new values, and the others are statistics."""

    def map_to_bytes(self, job: Job) -> Rows:
        """As `map_rows`, but each output per column is a slice of signed bytes, laid out as "byte_dot" reads them.

        Only a backend whose tuning allows screening or slices has this.
        """
        raise UnsupportedOperationError("byte_dot", type(self).__name__)

    def stored_tree(self, tree: Any, width: int) -> Any:
        """A `Tree` over rows of this width, in the form in which the backend searches it."""
        return tree

    def nan_watch(self) -> NanWatch:
        return NanWatch(self)

    @abstractmethod
    def top_k(self, rows_shape: tuple[int, ...], k: int, dtype: str) -> TopK:
        """An empty list of k neighbours for each row."""

    # Memory and threads.

    @abstractmethod
    def free_bytes(self) -> float: ...

    def ensure_room(self, size: int, shape: tuple[int, ...], advice: str) -> None:
        """Refuse at once to make a result that cannot fit."""
        if size > UNCHECKED_BYTES and size > (free := self.free_bytes()):
            sizes = f"needs {size / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB are free"
            raise MemoryError(f"a result of shape {shape} {sizes}: {advice}")

    def block_bytes(self, limits: Limits, share: float = Share.SCRATCH) -> float:
        """How much the temporaries of one block of array code should take."""
        return min(limits.bytes_for(share), self.tuning.max_block_bytes)

    def workspace_bytes(self, limits: Limits, wanted: float, share: float = Share.SCRATCH) -> float:
        """How much a workspace may take, of the `wanted` bytes. A GPU may allow more than the default `memory`."""
        return min(wanted, limits.bytes_for(share))

    def scope(self, threads: int | None = None) -> AbstractContextManager[Any]:
        """Within this, arrays are made on the backend's device, and all work keeps to `threads`."""
        return nullcontext()

    def wait(self) -> None:
        """Synchronize: wait for the work on the current stream to finish."""
        return

    def for_each[Item](self, function: Callable[[Item], Any], items: Sequence[Item], limits: Limits) -> None:
        """Call a function on each item, side by side if the backend has threads."""
        for item in items:
            function(item)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], limits: Limits
    ) -> Iterable[Result]:
        """As `for_each`, but gives the results in order, and holds only a few of them at a time."""
        return map(function, items)

    # Values.

    def is_true(self, condition: Array) -> bool:
        """Whether a condition is known to hold. Under `jit` none is, so checks pass and shortcuts are not taken."""
        return self.can_read_values and bool(condition)

    def may_be_true(self, condition: Array) -> bool:
        return not self.can_read_values or bool(condition)

    # Array operations that the standard lacks, or that a backend can do more quickly.

    def arange(self, *bounds: int) -> Array:
        return self.xp.arange(*bounds, dtype=self.index_dtype, device=self.device)

    def contiguous(self, array: Array, dtype: str) -> Array:
        """The array as programs read it: in this dtype and, for a kernel, in C order."""
        return self.xp.astype(array, getattr(self.xp, dtype), copy=False)

    def transposed(self, array: Array) -> Array:
        return array.mT

    def elementwise(self, function: Callable[..., Any], *operands: Any, **constants: Any) -> Any:
        """`function(xp, *operands, **constants)`, which gives an array or a tuple of arrays of the operands' shape.

        Operands are arrays that broadcast, numbers, `Positions` and `Lookup`. A backend may compile the function once
        for each value of the constants, so it should be defined in a module. It may take half precision as float32.
        """
        return function(self.xp, *map(self._as_array, operands), **constants)

    def _as_array(self, operand: Any) -> Any:
        if isinstance(operand, Positions):
            return self.xp.reshape(self.arange(operand.length), operand.shape)
        return operand.array if isinstance(operand, Lookup) else operand

    def column_sums(
        self, function: Callable[..., Any], *operands: Any, dtype: str | None = None, **constants: Any
    ) -> tuple[Array, ...]:
        """For each of the terms that an `elementwise` function gives, its sum over the rows, as one row of floats.

        Sums are taken in the widest float, and then rounded to `dtype` if that is given.
        """
        xp = self.xp
        widest = widest_float(xp, self.device)
        terms = self.elementwise(function, *operands, **constants)
        sums = (xp.sum(xp.astype(term, widest, copy=False), axis=-2, keepdims=True) for term in terms)
        return tuple(self.contiguous(total, dtype) if dtype else total for total in sums)

    def column_products(self, x: Array, y: Array) -> Array:
        """x.mT @ y, for finite values or NaN. The result may be in a wider float."""
        return x.mT @ y

    def unsort(self, values: Array, order: Array) -> Array:
        """Put values that follow an `argsort` along the last axis back in their first places."""
        return self.xp.take_along_axis(values, self.xp.argsort(order, axis=-1, stable=False), axis=-1)

    def partitioned(self, keys: Array, count: int) -> Array:
        """With the `count` lowest first, along the last axis. It may reorder `keys` in place."""
        return self.xp.sort(keys, axis=-1)

    def fill_diagonal(self, matrix: Array, offset: int, value: float) -> Array:
        """The matrix with this value at each (i, i + offset). The default writes in place, as NumPy and CuPy can."""
        n, m = matrix.shape[-2:]
        first = max(0, -offset)
        rows = self.arange(first, max(first, min(n, m - offset)))
        matrix[..., rows, rows + offset] = value
        return matrix

    def concat_blocks(self, blocks: Iterable[Array], length: int, axis: int, out: Array | None = None) -> Array:
        """Concatenate along a negative axis to a known length. The default holds only one block at a time."""
        blocks = iter(blocks)
        if out is None:
            first = next(blocks)
            if first.shape[axis] == length:
                return first
            shape = list(first.shape)
            shape[axis] = length
            out = self.xp.empty(tuple(shape), dtype=first.dtype, device=self.device)
            blocks = chain([first], blocks)
        start = 0
        later_axes = [slice(None)] * (-1 - axis)
        for block in blocks:
            stop = start + block.shape[axis]
            out[(..., slice(start, stop), *later_axes)] = block
            start = stop
        return out

    def map_blocks(
        self, function: Callable[[Array], Array], array: Array, blocks: Sequence[tuple[int, int]], limits: Limits
    ) -> Array:
        """Apply a function that treats each row alone to these blocks of rows, and concatenate the results."""
        results = (function(array[..., start:stop, :]) for start, stop in blocks)
        return self.concat_blocks(results, array.shape[-2], -2)

    def sort_pairs(self, pairs: Pairs, row_count: int, limits: Limits) -> tuple[Array, Array, Array]:
        """The values and `j` of pairs in order of (i, value, j), and where each row starts: a CSR matrix."""
        xp = self.xp
        order = xp.argsort(pairs.j, stable=True)
        for key in (pairs.values, pairs.i):
            order = xp.take(order, xp.argsort(xp.take(key, order), stable=True))
        rows = xp.astype(xp.take(pairs.i, order), self.index_dtype, copy=False)
        return xp.take(pairs.values, order), xp.take(pairs.j, order), xp.searchsorted(rows, self.arange(row_count + 1))
