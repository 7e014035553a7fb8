"""The sizes at which one route overtakes another on a GPU. They are estimates for an H100, and none was timed."""

from __future__ import annotations

from functools import cache

from gpuprox._backends.base import GPU_TUNING, TreeTuning, Tuning

# Tiles.
MAX_THIN_ROWS = 16  # with so few rows on one side, a square tile would spend its time on rows that are not there
MIN_THIN_LENGTH = 2048  # rows on the other side, below which any tile takes no longer than its launch
LARGE_TILES_PER_MULTIPROCESSOR = 2  # with fewer, smaller tiles keep more of the card busy
MAX_LARGE_TILE_COST = 6  # instructions a term, beyond which a large tile has no registers to spare
MAX_CHEAP_COST = 20  # instructions a term, beyond which loads hardly count, and a block may need all the registers
MIN_PAIRED_TILE_BYTES = 64  # in a row. Threads that each read a shorter one use whole sectors of memory anyway
TILES_PER_GROUP = 16  # tiles of x that go over y together, so that the L2 cache holds what they read
MIN_MIRRORED_COST = 64  # instructions a pair, below which scattered stores cost more than measuring it again
MAX_REMEASURING_SHARE = 1 / 4  # of a block's threads, beyond which measuring its whole tile again is quicker

# Searches.
FIRST_ROUND_PAIRS = 2**24  # a matrix of this size is selected from in about the time that it takes to start a round
ROUND_GROWTH = 8  # each round multiplies the rows seen by this, and so lists about as many times k pairs for a query
LISTED_PER_NEIGHBOUR = 2 * ROUND_GROWTH  # the room in a round's list: twice what it needs on average
BYTES_PER_LISTED_PAIR = 40  # with its link in a chain
MAX_SELECTED = 1024  # the longest list that fits in shared memory with as many new pairs beside it

# Trees.
LEAF_ROWS = 64  # a pair of leaves is one tile of middle size
OPEN_NODES_PER_LEAF = 16  # of queries, at one level of the tree. A few times what narrow rows need

# Folds.
FOLDING_BLOCKS = 2048  # of threads, that fill the largest card. Fewer tiles of x than this also share out y

# Sparse rows.
MIN_INDEXED_QUERIES = 4  # that pay for an inverted index, which takes about as long to build as a few rows to merge

# Joint counts of labels.
JOINT_TABLE_SIZES = (1024, 4096, 12288)  # cells. Smaller leave room for more warps, and the last takes a block's 48 KiB
COUNTING_WARPS_PER_MULTIPROCESSOR = 32  # with fewer pairs than this, the samples are split among warps too
MIN_SAMPLES_PER_SPLIT = 2**14  # fewer take less time than the launches that add up the tables
MIN_SAMPLES_PER_CELL = 8  # of a split, so that storing its table takes no longer than reading its codes

_FIRST_WITH_BYTE_PRODUCTS = 75  # compute capability
_WIDEST_BYTE_ROWS = 2**15  # beyond which sums of products of bytes could overflow 32 bits


@cache
def tuning_of(capability: int) -> Tuning:
    tuning = GPU_TUNING._replace(
        bytes_per_neighbour=LISTED_PER_NEIGHBOUR * BYTES_PER_LISTED_PAIR,
        trees=TreeTuning(
            leaf_rows=LEAF_ROWS,
            subtree_rows=2**62,
            min_ordered_rows=0,
            min_terms=4e11,  # the plain kernel does this in the time of the few hundred launches of a tree
            build_terms=4e11,
            build_terms_per_row=2e5,
            reading_cost=0,
            entry_terms=0,
            pair_cost=32,  # a whole leaf of queries visits what any of them must
        ),
        fuses_elementwise=True,
        has_float32_column_products=True,
        ranks_by_table=True,
        max_popcount_cells=25,  # bits cost more with each cell, and a table's atomic additions collide less
        min_popcount_pairs=2**14,  # fewer leave most of the card idle, since only tables split the samples
        max_joint_table_cells=max(JOINT_TABLE_SIZES),
        loop_workers=4096,  # about the warps that a card holds at once
        min_spread_work=1e6,  # a warp does less than this in the time of a few launches
        max_unspread_work=1.5e7,  # more would make launches long, and the tables of thousands of warps too large
    )
    if capability < _FIRST_WITH_BYTE_PRODUCTS:
        return tuning
    return tuning._replace(
        screened_widths=range(8, _WIDEST_BYTE_ROWS + 1),
        min_screened_terms=4e10,  # the plain kernel does this in the time that the host takes to start the rounds
        max_unsampled_queries=2**62,  # the kernel gives up by itself when too many pairs survive
        sliced_widths=range(64, _WIDEST_BYTE_ROWS + 1),
        min_sliced_rows=128,  # slicing a row takes as long as measuring it against dozens
        min_sliced_terms=2e9,  # the plain kernel does this in the time that it takes to start slicing
    )
