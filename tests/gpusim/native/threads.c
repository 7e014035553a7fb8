// Runs the threads of one block, with barriers and warp operations.
//
// Each thread is a fiber: it has its own stack, and runs until it must wait for others. When none can run, the
// scheduler releases those whose wait is over. A kernel that never waits needs no fibers and runs as a plain loop.
#include "driver.h"
#include <string.h>

// The extra cache line keeps the tops of the stacks out of the same cache set.
enum { STACK_BYTES = 128 * 1024 + 64 };

typedef enum { RUNNABLE, AT_BLOCK_BARRIER, AT_WARP_BARRIER, FINISHED } ThreadState;

typedef struct {
    void *stack_pointer;
    ThreadState state;
    u32 mask;      // the lanes that it waits for at a warp barrier
    u32 offered;   // the value that it brings to the barrier it waits at
    u32 published; // the value that it brought to its last warp barrier, which slower lanes may still read
    u32 ballot;    // the lanes that brought a nonzero value to that barrier
} Thread;

// What switch_stack pops when it first enters a fiber.
typedef struct {
    u64 saved_registers[6];
    void (*entry)(void);
    u64 padding; // where a caller's return address would be, so that the stack is aligned as the ABI requires
} InitialFrame;

static Thread threads[MAX_THREADS_PER_BLOCK];
static _Alignas(64) char stacks[MAX_THREADS_PER_BLOCK][STACK_BYTES];
static void *scheduler_stack_pointer;
static char *running_stack_top;
static u32 block_votes;

// Save the x86-64 callee-saved registers and the stack pointer, then resume the code that saved `to`.
// swapcontext would do, but it makes a system call each time.
__attribute__((naked, noipa)) static void switch_stack(void **from, void *to) {
    __asm__("push %rbp\n"
            "push %rbx\n"
            "push %r12\n"
            "push %r13\n"
            "push %r14\n"
            "push %r15\n"
            "mov %rsp, (%rdi)\n"
            "mov %rsi, %rsp\n"
            "pop %r15\n"
            "pop %r14\n"
            "pop %r13\n"
            "pop %r12\n"
            "pop %rbx\n"
            "pop %rbp\n"
            "ret\n");
}

// A thread's local memory is on the stack that it runs on.
bool is_local_address(u64 address) {
    return address >= (u64)__builtin_frame_address(0) && address < (u64)running_stack_top;
}

static u32 rank_at_step(u32 step) {
    return launch.reversed ? launch.threads_per_block - 1 - step : step;
}

static void set_position(u32 rank) {
    Dim3 block = position.ntid;
    position.rank = rank;
    // Most blocks have one dimension, and division is slow.
    if (rank < block.x) {
        position.tid = (Dim3){rank, 0, 0};
    } else {
        position.tid = (Dim3){rank % block.x, rank / block.x % block.y, rank / block.x / block.y};
    }
}

static void suspend(ThreadState state) {
    Thread *self = &threads[position.rank];
    self->state = state;
    switch_stack(&self->stack_pointer, scheduler_stack_pointer);
}

static void fiber_main(void) {
    launch.kernel->body(launch.arguments);
    suspend(FINISHED);
}

static void create_fiber(u32 rank) {
    InitialFrame *frame = (InitialFrame *)(stacks[rank] + STACK_BYTES) - 1;
    frame->entry = fiber_main;
    threads[rank].stack_pointer = frame;
    threads[rank].state = RUNNABLE;
}

static void resume(u32 rank) {
    set_position(rank);
    running_stack_top = stacks[rank] + STACK_BYTES;
    switch_stack(&scheduler_stack_pointer, threads[rank].stack_pointer);
}

static bool has_lane(u32 mask, u32 lane) {
    return (mask >> lane) & 1;
}

static void release_block_barrier(void) {
    begin_barrier_interval();
    block_votes = 0;
    for (u32 rank = 0; rank < launch.threads_per_block; rank++) {
        if (threads[rank].state == AT_BLOCK_BARRIER) {
            threads[rank].state = RUNNABLE;
            block_votes += threads[rank].offered;
        }
    }
}

// Release the lanes of the mask if all of them have arrived. Lanes that have finished are not waited for.
static bool try_release_warp(u32 first_rank, u32 mask) {
    Thread *warp = &threads[first_rank];
    u32 arrived = 0;
    u32 ballot = 0;
    for (u32 lane = 0; lane < WARP_SIZE && first_rank + lane < launch.threads_per_block; lane++) {
        if (!has_lane(mask, lane) || warp[lane].state == FINISHED) {
            continue;
        }
        if (warp[lane].state != AT_WARP_BARRIER || warp[lane].mask != mask) {
            return false;
        }
        arrived |= 1u << lane;
        ballot |= (u32)(warp[lane].offered != 0) << lane;
    }
    for (u32 lane = 0; lane < WARP_SIZE; lane++) {
        if (has_lane(arrived, lane)) {
            warp[lane].state = RUNNABLE;
            warp[lane].published = warp[lane].offered;
            warp[lane].ballot = ballot;
        }
    }
    return true;
}

static bool release_warp_barriers(void) {
    bool released = false;
    for (u32 rank = 0; rank < launch.threads_per_block; rank++) {
        if (threads[rank].state == AT_WARP_BARRIER) {
            released |= try_release_warp(rank - rank % WARP_SIZE, threads[rank].mask);
        }
    }
    return released;
}

static void run_fibers(void) {
    for (u32 rank = 0; rank < launch.threads_per_block; rank++) {
        create_fiber(rank);
    }
    while (true) {
        u32 unfinished = 0;
        u32 at_block_barrier = 0;
        for (u32 step = 0; step < launch.threads_per_block; step++) {
            u32 rank = rank_at_step(step);
            if (threads[rank].state == RUNNABLE) {
                resume(rank);
            }
            unfinished += threads[rank].state != FINISHED;
            at_block_barrier += threads[rank].state == AT_BLOCK_BARRIER;
        }
        if (unfinished == 0) {
            return;
        }
        if (at_block_barrier == unfinished) {
            release_block_barrier();
        } else if (!release_warp_barriers()) {
            fault("deadlock: threads wait for each other at different barriers");
        }
    }
}

static void run_in_turn(void) {
    running_stack_top = __builtin_frame_address(0);
    for (u32 step = 0; step < launch.threads_per_block; step++) {
        set_position(rank_at_step(step));
        launch.kernel->body(launch.arguments);
    }
}

void run_block(void) {
    begin_barrier_interval();
    drop_copies();
    reset_exchanges();
    memset(shared_memory, POISON, launch.shared_bytes);
    if (launch.kernel->synchronizes) {
        run_fibers();
    } else {
        run_in_turn();
    }
}

u32 block_barrier(int vote) {
    threads[position.rank].offered = vote != 0;
    suspend(AT_BLOCK_BARRIER);
    return block_votes;
}

static void warp_barrier(u32 value, u32 mask) {
    if (!has_lane(mask, position.rank % WARP_SIZE)) {
        fault("a lane is missing from its own mask %#x", mask);
    }
    threads[position.rank].offered = value;
    threads[position.rank].mask = mask;
    suspend(AT_WARP_BARRIER);
}

u32 warp_ballot(u32 vote, u32 mask) {
    warp_barrier(vote, mask);
    return threads[position.rank].ballot;
}

// This follows the pseudocode for shfl.sync in the PTX manual. `bounds` packs a segment mask and a lane limit.
u32 warp_shuffle(ShuffleMode mode, u32 value, u32 lane_operand, u32 bounds, u32 mask, int *in_range) {
    warp_barrier(value, mask);

    int lane = position.rank % WARP_SIZE;
    int operand = lane_operand % WARP_SIZE;
    int segment_mask = (bounds >> 8) % WARP_SIZE;
    int segment_start = lane & segment_mask;
    int limit = segment_start | (bounds % WARP_SIZE & ~segment_mask);

    int source = lane;
    switch (mode) {
    case SHUFFLE_UP:
        source = lane - operand;
        break;
    case SHUFFLE_DOWN:
        source = lane + operand;
        break;
    case SHUFFLE_BFLY:
        source = lane ^ operand;
        break;
    case SHUFFLE_IDX:
        source = segment_start | (operand & ~segment_mask);
        break;
    }
    *in_range = mode == SHUFFLE_UP ? source >= limit : source <= limit;
    return *in_range ? threads[position.rank - lane + source].published : value;
}
