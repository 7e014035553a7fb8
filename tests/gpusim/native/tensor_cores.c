// ldmatrix and mma, with the layouts of fragments that the PTX manual gives.
//
// A matrix here has 8 rows of 16 bytes, and is held by a warp: lane 4g + q has word q of row g.
#include "driver.h"
#include <string.h>

enum { ROW_BYTES = 16, LANES_PER_ROW = 4, MAX_MATRICES = 6 };

typedef u32 Matrix[WARP_SIZE];

// Each warp has two sets, used in turn, since a lane may reach its next instruction before another has read this one's.
static Matrix exchanged[MAX_THREADS_PER_BLOCK / WARP_SIZE][2][MAX_MATRICES];
static u32 turns[MAX_THREADS_PER_BLOCK];

// Give one word of each of some matrices, wait for the warp, and return the matrices.
static Matrix *exchange(const u32 *words, u32 count) {
    u32 lane = position.rank % WARP_SIZE;
    u32 turn = turns[position.rank] ^= 1;
    Matrix *matrices = exchanged[position.rank / WARP_SIZE][turn];
    for (u32 k = 0; k < count; k++) {
        matrices[k][lane] = words[k];
    }
    u32 ballot = warp_ballot(1, ~0u);
    if (ballot != ~0u) {
        fault("a matrix instruction needs the whole warp, and has only the lanes %#x", ballot);
    }
    return matrices;
}

void reset_exchanges(void) {
    memset(turns, 0, launch.threads_per_block * sizeof *turns);
}

void load_matrices(u32 *words, u32 count, u32 row_offset) {
    u32 lane = position.rank % WARP_SIZE;
    const u32 *row_offsets = exchange(&row_offset, 1)[0];
    for (u32 k = 0; k < count; k++) {
        const u32 *row = shared_pointer(row_offsets[8 * k + lane / LANES_PER_ROW], ROW_BYTES, READ);
        words[k] = row[lane % LANES_PER_ROW];
    }
}

static s32 dot(const Matrix a, u32 a_row, const Matrix b, u32 b_row) {
    const s8 *first = (const s8 *)a + ROW_BYTES * a_row;
    const s8 *second = (const s8 *)b + ROW_BYTES * b_row;
    s32 sum = 0;
    for (u32 k = 0; k < ROW_BYTES; k++) {
        sum += first[k] * second[k];
    }
    return sum;
}

// The matrices of `a` go down its rows and then along them. Those of `b` go along its rows, which are columns of the
// result. Lane 4g + q sums row g of each half of the result, at the columns 2q and 2q + 1.
void multiply_matrices(s32 *sums, const u32 *a, const u32 *b, u32 halves) {
    u32 lane = position.rank % WARP_SIZE;
    u32 a_count = halves * halves;
    u32 words[MAX_MATRICES];
    memcpy(words, a, a_count * sizeof *a);
    memcpy(words + a_count, b, halves * sizeof *b);
    Matrix *matrices = exchange(words, a_count + halves);

    for (u32 down = 0; down < halves; down++) {
        for (u32 along = 0; along < halves; along++) {
            for (u32 k = 0; k < 2; k++) {
                u32 column = 2 * (lane % LANES_PER_ROW) + k;
                const u32 *left = matrices[along * halves + down];
                sums[2 * down + k] += (u32)dot(left, lane / LANES_PER_ROW, matrices[a_count + along], column);
            }
        }
    }
}
