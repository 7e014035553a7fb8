// What the parts of the fake driver share. Functions named cu* and cuda* stand in for CUDA's own.
#pragma once

#include "kernel.h"
#include <stdbool.h>
#include <stddef.h>

#define DEVICE_MEMORY_BYTES (8ull << 30)

enum {
    DEVICE_COUNT = 2,
    MAX_STREAMS = 64,
    MAX_THREADS_PER_BLOCK = 1024,
    MAX_BLOCK_Z = 64,
    MAX_GRID_X = 0x7fffffff,
    MAX_GRID_YZ = 65535,
    DEFAULT_SHARED_BYTES = 48 * 1024,
    MAX_SHARED_BYTES = 64 * 1024, // which a kernel must ask for. It is the most that every card has
    POISON = 0xff, // fresh memory reads as NaN, or as -1
};

// CUDA's error codes. The driver and the runtime agree on these.
typedef enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
} Status;

// state.c

// The same fields, in the same order, as Counts in driver.py.
typedef struct {
    u64 launches;
    u64 synchronizations;
    u64 uploads;
    u64 downloads;
    u64 uploaded_bytes;
    u64 downloaded_bytes;
    u64 pinned_uploads;
    u64 pinned_downloads;
    u64 global_reads;
    u64 live_bytes;
    u64 peak_bytes;
} Counts;

extern Counts counts;

// Keep the text for the Python exception, and return the status.
Status fail(Status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *error_text(void);

// One lock guards all of the driver's state. This holds it until the end of the enclosing scope.
#define LOCK_DRIVER() __attribute__((cleanup(unlock_driver), unused)) int driver_lock = lock_driver()
int lock_driver(void);
void unlock_driver(int *unused);

// devices.c

extern _Thread_local int current_device;
bool runs_in_reverse(int device);

// streams.c

typedef struct Stream Stream;

// For each stream, a number of its operations.
typedef struct {
    u64 ticks[MAX_STREAMS];
} Clock;

// The accesses to an allocation that later ones must be ordered after.
typedef struct {
    int writer;     // the stream of the last write
    u64 write_tick; // 0 if there has been none
    Clock reads;
} History;

Stream *find_stream(Stream *handle);
int stream_device(const Stream *stream);
bool is_legacy_stream(const Stream *stream);
void begin_operation(Stream *stream);
Status record_access(History *history, const Stream *stream, Access access);
void wait_for_stream(Stream *stream);
void wait_for_device(int device);

// memory.c

typedef struct Allocation {
    u64 start, end;
    int device;
    u64 checked_in_launch[ATOMIC + 1]; // for each kind of access, the last launch that made one
    History history;
    struct Allocation *next_free;
} Allocation;

// Device memory is one range of addresses, the arena. Each page of it belongs to at most one allocation.
#define ARENA_BYTES (1ull << 40)
enum { ARENA_PAGE_BYTES = 512 };

extern u64 arena_start;
extern Allocation **page_owners;

static inline bool is_device_address(u64 address) {
    return address - arena_start < ARENA_BYTES;
}

// The allocation that holds all of these bytes of the arena, or NULL.
static inline Allocation *find_allocation(u64 address, u64 size) {
    Allocation *allocation = page_owners[(address - arena_start) / ARENA_PAGE_BYTES];
    return allocation && address + size <= allocation->end ? allocation : NULL;
}

bool is_pinned(const void *pointer);

// launch.c

typedef struct {
    const Kernel *kernel;
    void **arguments;
    Stream *stream;
    u64 number;
    int device;
    bool reversed;
    u32 threads_per_block;
    u32 shared_bytes;
    bool checks_races;
} Launch;

extern Launch launch;

// threads.c

void run_block(void);
bool is_local_address(u64 address);

// copies_async.c

// Forget the copies that a block left under way.
void drop_copies(void);

// tensor_cores.c

void reset_exchanges(void);

// access.c

// Shared-memory accesses before this call cannot race with those after it.
void begin_barrier_interval(void);
