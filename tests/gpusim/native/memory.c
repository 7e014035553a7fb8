// Allocation of device memory and of pinned host memory.
#include "driver.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    HOST_PAGE_BYTES = 4096,
    // Unowned pages between allocations, so that a small overrun does not land in a neighbour.
    GUARD_BYTES = 2 * ARENA_PAGE_BYTES,
    // Freed allocations of fewer pages than this are reused. Larger ones go back to the system.
    SMALL_PAGE_COUNT = 256,
    // Larger allocations are not poisoned, so that the parts a test never touches cost no host memory.
    MAX_POISONED_BYTES = 128 << 20,
};

// Values of cudaMemoryType, and the device that CUDA reports for memory it does not know.
typedef enum { MEMORY_UNREGISTERED, MEMORY_HOST, MEMORY_DEVICE } MemoryType;
enum { NO_DEVICE = -2 };

// The first fields of cudaPointerAttributes.
typedef struct {
    MemoryType type;
    int device;
    void *device_pointer;
    void *host_pointer;
} PointerAttributes;

typedef struct PinnedBlock {
    char *start;
    size_t size;
    struct PinnedBlock *next;
} PinnedBlock;

u64 arena_start;
Allocation **page_owners;

static u64 arena_used = HOST_PAGE_BYTES;
static u64 used_bytes[DEVICE_COUNT];
static Allocation *free_lists[SMALL_PAGE_COUNT]; // by number of pages
static PinnedBlock *pinned_blocks;

static void *reserve_addresses(u64 size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        perror("gpusim cannot reserve addresses for device memory");
        abort();
    }
    return start;
}

__attribute__((constructor)) static void reserve_arena(void) {
    arena_start = (u64)reserve_addresses(ARENA_BYTES);
    page_owners = reserve_addresses(ARENA_BYTES / ARENA_PAGE_BYTES * sizeof(Allocation *));
}

static u64 round_up(u64 value, u64 multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

static u64 page_count(u64 size) {
    return round_up(size, ARENA_PAGE_BYTES) / ARENA_PAGE_BYTES;
}

static void set_owner(u64 start, u64 pages, Allocation *owner) {
    u64 first = (start - arena_start) / ARENA_PAGE_BYTES;
    for (u64 page = first; page < first + pages; page++) {
        page_owners[page] = owner;
    }
}

// Return an allocation in which only `start` is set, or NULL if the arena is used up.
static Allocation *take_pages(u64 pages) {
    if (pages < SMALL_PAGE_COUNT && free_lists[pages]) {
        Allocation *reused = free_lists[pages];
        free_lists[pages] = reused->next_free;
        return reused;
    }
    // A large allocation has whole host pages to itself, so that they can be given back.
    u64 alignment = pages < SMALL_PAGE_COUNT ? ARENA_PAGE_BYTES : HOST_PAGE_BYTES;
    u64 offset = round_up(arena_used, alignment);
    u64 end = offset + round_up(pages * ARENA_PAGE_BYTES, alignment) + GUARD_BYTES;
    if (end > ARENA_BYTES) {
        return NULL;
    }
    arena_used = end;
    Allocation *allocation = malloc(sizeof(Allocation));
    allocation->start = arena_start + offset;
    return allocation;
}

Status cudaMalloc(void **pointer, size_t size) {
    LOCK_DRIVER();
    *pointer = NULL;
    if (size == 0) {
        return SUCCESS;
    }
    if (size > DEVICE_MEMORY_BYTES - used_bytes[current_device]) {
        return fail(OUT_OF_MEMORY, "out of memory");
    }
    Allocation *allocation = take_pages(page_count(size));
    if (!allocation) {
        return fail(OUT_OF_MEMORY, "the simulator has run out of device addresses");
    }
    u64 start = allocation->start;
    *allocation = (Allocation){.start = start, .end = start + size, .device = current_device};
    set_owner(start, page_count(size), allocation);

    used_bytes[current_device] += size;
    counts.live_bytes += size;
    if (counts.live_bytes > counts.peak_bytes) {
        counts.peak_bytes = counts.live_bytes;
    }
    *pointer = (void *)start;
    if (size < MAX_POISONED_BYTES) {
        memset(*pointer, POISON, size);
    }
    return SUCCESS;
}

static Allocation *allocation_at(const void *pointer) {
    return is_device_address((u64)pointer) ? find_allocation((u64)pointer, 0) : NULL;
}

// CUDA's own cudaFree waits for the device. This one orders nothing, since CuPy's memory pool would rarely call it.
Status cudaFree(void *pointer) {
    LOCK_DRIVER();
    if (!pointer) {
        return SUCCESS;
    }
    Allocation *allocation = allocation_at(pointer);
    if (!allocation || allocation->start != (u64)pointer) {
        return fail(INVALID_VALUE, "%p is not the start of a device allocation", pointer);
    }
    u64 size = allocation->end - allocation->start;
    u64 pages = page_count(size);
    set_owner(allocation->start, pages, NULL);
    used_bytes[allocation->device] -= size;
    counts.live_bytes -= size;

    if (pages < SMALL_PAGE_COUNT) {
        allocation->next_free = free_lists[pages];
        free_lists[pages] = allocation;
    } else {
        madvise(pointer, round_up(size, HOST_PAGE_BYTES), MADV_DONTNEED);
        free(allocation);
    }
    return SUCCESS;
}

Status cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    LOCK_DRIVER();
    *free_bytes = DEVICE_MEMORY_BYTES - used_bytes[current_device];
    *total_bytes = DEVICE_MEMORY_BYTES;
    return SUCCESS;
}

Status cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    LOCK_DRIVER();
    if (posix_memalign(pointer, HOST_PAGE_BYTES, size) != 0) {
        return fail(OUT_OF_MEMORY, "out of memory");
    }
    PinnedBlock *block = malloc(sizeof(PinnedBlock));
    *block = (PinnedBlock){.start = *pointer, .size = size, .next = pinned_blocks};
    pinned_blocks = block;
    return SUCCESS;
}

Status cudaFreeHost(void *pointer) {
    LOCK_DRIVER();
    for (PinnedBlock **link = &pinned_blocks; *link; link = &(*link)->next) {
        PinnedBlock *block = *link;
        if (block->start == pointer) {
            *link = block->next;
            free(block->start);
            free(block);
            return SUCCESS;
        }
    }
    return pointer ? fail(INVALID_VALUE, "%p is not the start of a pinned allocation", pointer) : SUCCESS;
}

bool is_pinned(const void *pointer) {
    for (const PinnedBlock *block = pinned_blocks; block; block = block->next) {
        if ((u64)pointer - (u64)block->start < block->size) {
            return true;
        }
    }
    return false;
}

Status cudaPointerGetAttributes(PointerAttributes *attributes, void *pointer) {
    LOCK_DRIVER();
    const Allocation *allocation = allocation_at(pointer);
    if (allocation) {
        *attributes = (PointerAttributes){MEMORY_DEVICE, allocation->device, .device_pointer = pointer};
    } else if (is_pinned(pointer)) {
        *attributes = (PointerAttributes){MEMORY_HOST, current_device, .host_pointer = pointer};
    } else {
        *attributes = (PointerAttributes){MEMORY_UNREGISTERED, NO_DEVICE, .host_pointer = pointer};
    }
    return SUCCESS;
}
