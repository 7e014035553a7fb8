// The checks on a kernel's loads and stores.
#include "driver.h"

// Stands for more than one thread, so that it differs from every rank.
enum { SEVERAL_THREADS = MAX_THREADS_PER_BLOCK };

// The last accesses to one unit of shared memory. They matter only within the barrier interval that made them.
typedef struct {
    u64 write_interval, read_interval;
    u32 writer, reader;
} SharedHistory;

_Alignas(256) char shared_memory[MAX_SHARED_BYTES];

static SharedHistory shared_histories[MAX_SHARED_BYTES];
static u64 barrier_interval;

static const char *const access_names[] = {[READ] = "read", [WRITE] = "write", [ATOMIC] = "atomic update"};

// Sizes are powers of two.
static void check_alignment(u64 address, u32 size, Access access) {
    if (address & (size - 1)) {
        fault("misaligned address: %s of %u bytes at %#llx", access_names[access], size, address);
    }
}

static bool is_module_variable(u64 address, u32 size) {
    for (const Variable *variable = launch.kernel->variables; variable->start; variable++) {
        u64 start = (u64)variable->start;
        if (address >= start && address + size <= start + variable->size) {
            return true;
        }
    }
    return false;
}

// The checks whose answer is the same for every access of one kind to one allocation, in one launch.
static void check_first_access(Allocation *allocation, Access access) {
    if (allocation->device != launch.device) {
        fault("memory of another device: %s of an allocation on device %d", access_names[access], allocation->device);
    }
    if (record_access(&allocation->history, launch.stream, access) != SUCCESS) {
        fault("%s", error_text());
    }
    allocation->checked_in_launch[access] = launch.number;
}

void *global_pointer(u64 address, u32 size, Access access) {
    check_alignment(address, size, access);
    counts.global_reads += access == READ;
    if (!is_device_address(address)) {
        if (!is_module_variable(address, size)) {
            fault("host pointer or wild pointer: %s at %#llx", access_names[access], address);
        }
        return (void *)address;
    }
    Allocation *allocation = find_allocation(address, size);
    if (!allocation) {
        fault("out of bounds: %s of %u bytes at %#llx", access_names[access], size, address);
    }
    if (allocation->checked_in_launch[access] != launch.number) {
        check_first_access(allocation, access);
    }
    return (void *)address;
}

void begin_barrier_interval(void) {
    barrier_interval++;
}

// An atomic update counts as a read, so it races only with a plain write.
static void check_race(SharedHistory *history, u32 offset, Access access) {
    u32 self = position.rank;
    bool written_by_another = history->write_interval == barrier_interval && history->writer != self;
    bool read_by_another = history->read_interval == barrier_interval && history->reader != self;

    if (written_by_another || (access == WRITE && read_by_another)) {
        fault("shared-memory race: no barrier between another thread's %s and this %s at offset %u",
              written_by_another ? "write" : "read", access_names[access], offset);
    }
    if (access == WRITE) {
        history->write_interval = barrier_interval;
        history->writer = self;
    } else {
        history->read_interval = barrier_interval;
        history->reader = read_by_another ? SEVERAL_THREADS : self;
    }
}

void *shared_pointer(u32 offset, u32 size, Access access) {
    check_alignment(offset, size, access);
    if ((u64)offset + size > launch.shared_bytes) {
        fault("out of bounds: %s at offset %u of %u bytes of shared memory", access_names[access], offset,
              launch.shared_bytes);
    }
    if (launch.checks_races) {
        int unit_shift = __builtin_ctz(launch.kernel->narrowest_shared_access);
        for (u32 unit = offset >> unit_shift; unit < (offset + size) >> unit_shift; unit++) {
            check_race(&shared_histories[unit], offset, access);
        }
    }
    return shared_memory + offset;
}

// A generic address can be in any state space.
void *generic_pointer(u64 address, u32 size, Access access) {
    u64 shared_offset = address - (u64)shared_memory;
    if (shared_offset < sizeof shared_memory) {
        return shared_pointer(shared_offset, size, access);
    }
    if (is_local_address(address)) {
        check_alignment(address, size, access);
        return (void *)address;
    }
    return global_pointer(address, size, access);
}
