// cp.async. A copy arrives as late as it may, so a kernel that does not wait for it reads poison.
#include "driver.h"
#include <string.h>

enum { MAX_COPIES_UNDER_WAY = 256 };

typedef struct {
    u32 shared_offset, size, group;
    const void *source;
} Copy;

// One thread's copies, oldest first.
typedef struct {
    u32 count;
    u32 open_group;
    Copy copies[MAX_COPIES_UNDER_WAY];
} Queue;

static Queue queues[MAX_THREADS_PER_BLOCK];

void drop_copies(void) {
    for (u32 rank = 0; rank < launch.threads_per_block; rank++) {
        queues[rank].count = 0;
    }
}

void copy_async(u32 shared_offset, u64 address, u32 size) {
    Queue *queue = &queues[position.rank];
    if (queue->count == MAX_COPIES_UNDER_WAY) {
        fault("too many asynchronous copies are under way");
    }
    memset(shared_pointer(shared_offset, size, WRITE), POISON, size);
    queue->copies[queue->count++] = (Copy){shared_offset, size, queue->open_group, global_pointer(address, size, READ)};
}

void commit_copies(void) {
    queues[position.rank].open_group++;
}

void wait_for_copies(u32 groups_left) {
    Queue *queue = &queues[position.rank];
    u32 kept = 0;
    for (u32 k = 0; k < queue->count; k++) {
        Copy copy = queue->copies[k];
        if (queue->open_group - copy.group > groups_left) {
            memcpy(shared_pointer(copy.shared_offset, copy.size, WRITE), copy.source, copy.size);
        } else {
            queue->copies[kept++] = copy;
        }
    }
    queue->count = kept;
}
