// Streams and events, and the check that conflicting accesses from different streams are ordered.
//
// All work runs as soon as it is submitted, so a missing wait would never change a result. Vector clocks find it
// instead. A stream's clock says how many operations of each stream are sure to finish before its next one starts.
// The host's clock says how many the host has waited for. To wait for something is to merge its clock into one's own.
#include "driver.h"
#include <stdlib.h>

// CUDA's flag, and its handles for the default streams. A null handle also means the legacy stream.
enum { FLAG_NON_BLOCKING = 1 };
enum { HANDLE_LEGACY = 1, HANDLE_PER_THREAD = 2 };

// The table starts with each device's legacy stream, then each device's per-thread stream, which all threads share.
enum { FIRST_PER_THREAD_STREAM = DEVICE_COUNT, FIRST_CREATED_STREAM = 2 * DEVICE_COUNT };

struct Stream {
    bool in_use;
    bool non_blocking;
    int device;
    Clock clock;
};

typedef struct {
    int device;
    Clock clock;
} Event;

static Stream streams[MAX_STREAMS];
static Clock host_clock;

// The operations submitted to each device's blocking streams, and those that they wait for.
static Clock blocking_work[DEVICE_COUNT];

__attribute__((constructor)) static void create_default_streams(void) {
    for (int index = 0; index < FIRST_CREATED_STREAM; index++) {
        streams[index] = (Stream){.in_use = true, .device = index % DEVICE_COUNT};
    }
}

static void merge(Clock *into, const Clock *from) {
    for (int index = 0; index < MAX_STREAMS; index++) {
        if (from->ticks[index] > into->ticks[index]) {
            into->ticks[index] = from->ticks[index];
        }
    }
}

static int index_of(const Stream *stream) {
    return stream - streams;
}

Stream *find_stream(Stream *handle) {
    if (handle == NULL || (u64)handle == HANDLE_LEGACY) {
        return &streams[current_device];
    }
    if ((u64)handle == HANDLE_PER_THREAD) {
        return &streams[FIRST_PER_THREAD_STREAM + current_device];
    }
    return handle;
}

int stream_device(const Stream *stream) {
    return stream->device;
}

bool is_legacy_stream(const Stream *stream) {
    return index_of(stream) < FIRST_PER_THREAD_STREAM;
}

// The legacy stream and the blocking streams of a device wait for each other without being asked.
static void add_implicit_waits(Stream *stream) {
    merge(&stream->clock, &host_clock);
    if (is_legacy_stream(stream)) {
        merge(&stream->clock, &blocking_work[stream->device]);
    } else if (!stream->non_blocking) {
        merge(&stream->clock, &streams[stream->device].clock);
    }
}

void begin_operation(Stream *stream) {
    add_implicit_waits(stream);
    stream->clock.ticks[index_of(stream)]++;
    if (!stream->non_blocking) {
        merge(&blocking_work[stream->device], &stream->clock);
    }
}

static Status unordered(const char *access, const char *earlier_access) {
    return fail(LAUNCH_FAILED, "unordered access across streams: a %s does not wait for another stream's %s", access,
                earlier_access);
}

// Check that the stream's current operation may access an allocation, and remember that it did.
Status record_access(History *history, const Stream *stream, Access access) {
    const u64 *finished = stream->clock.ticks;
    int self = index_of(stream);

    if (history->write_tick > finished[history->writer]) {
        return unordered(access == READ ? "read" : "write", "write");
    }
    if (access == READ) {
        history->reads.ticks[self] = finished[self];
        return SUCCESS;
    }
    for (int reader = 0; reader < MAX_STREAMS; reader++) {
        if (history->reads.ticks[reader] > finished[reader]) {
            return unordered("write", "read");
        }
    }
    history->writer = self;
    history->write_tick = finished[self];
    return SUCCESS;
}

void wait_for_stream(Stream *stream) {
    if (is_legacy_stream(stream)) {
        add_implicit_waits(stream);
    }
    merge(&host_clock, &stream->clock);
}

void wait_for_device(int device) {
    for (int index = 0; index < MAX_STREAMS; index++) {
        if (streams[index].device == device) {
            merge(&host_clock, &streams[index].clock);
        }
    }
}

// A new stream counts as ordered after the last one in its slot. That hides no fault if the host waited for that one.
static Stream *find_free_slot(void) {
    Stream *fallback = NULL;
    for (int index = FIRST_CREATED_STREAM; index < MAX_STREAMS; index++) {
        Stream *stream = &streams[index];
        if (stream->in_use) {
            continue;
        }
        if (host_clock.ticks[index] == stream->clock.ticks[index]) {
            return stream;
        }
        fallback = stream;
    }
    return fallback;
}

Status cudaStreamCreateWithFlags(Stream **handle, unsigned flags) {
    LOCK_DRIVER();
    Stream *stream = find_free_slot();
    if (!stream) {
        return fail(OUT_OF_MEMORY, "the simulator holds at most %d streams at once", MAX_STREAMS);
    }
    int index = index_of(stream);
    u64 ticks_so_far = stream->clock.ticks[index];
    *stream = (Stream){.in_use = true, .non_blocking = flags & FLAG_NON_BLOCKING, .device = current_device};
    stream->clock.ticks[index] = ticks_so_far;
    *handle = stream;
    return SUCCESS;
}

Status cudaStreamCreate(Stream **handle) {
    return cudaStreamCreateWithFlags(handle, 0);
}

Status cudaStreamCreateWithPriority(Stream **handle, unsigned flags, int priority) {
    return cudaStreamCreateWithFlags(handle, flags);
}

Status cudaStreamDestroy(Stream *stream) {
    LOCK_DRIVER();
    stream->in_use = false;
    return SUCCESS;
}

Status cudaStreamGetFlags(Stream *handle, unsigned *flags) {
    *flags = find_stream(handle)->non_blocking ? FLAG_NON_BLOCKING : 0;
    return SUCCESS;
}

Status cudaStreamIsCapturing(Stream *handle, int *is_capturing) {
    *is_capturing = false;
    return SUCCESS;
}

Status cudaEventCreate(Event **event) {
    *event = calloc(1, sizeof(Event));
    (*event)->device = current_device;
    return SUCCESS;
}

Status cudaEventCreateWithFlags(Event **event, unsigned flags) {
    return cudaEventCreate(event);
}

Status cudaEventDestroy(Event *event) {
    free(event);
    return SUCCESS;
}

Status cudaEventRecord(Event *event, Stream *handle) {
    LOCK_DRIVER();
    Stream *stream = find_stream(handle);
    if (event->device != stream->device) {
        return fail(INVALID_HANDLE, "an event of device %d was recorded on a stream of device %d", event->device,
                    stream->device);
    }
    begin_operation(stream);
    event->clock = stream->clock;
    return SUCCESS;
}

Status cudaStreamWaitEvent(Stream *handle, Event *event, unsigned flags) {
    LOCK_DRIVER();
    Stream *stream = find_stream(handle);
    merge(&stream->clock, &event->clock);
    begin_operation(stream);
    return SUCCESS;
}

Status cudaStreamSynchronize(Stream *handle) {
    LOCK_DRIVER();
    counts.synchronizations++;
    wait_for_stream(find_stream(handle));
    return SUCCESS;
}

Status cudaEventSynchronize(Event *event) {
    LOCK_DRIVER();
    counts.synchronizations++;
    merge(&host_clock, &event->clock);
    return SUCCESS;
}

Status cudaDeviceSynchronize(void) {
    LOCK_DRIVER();
    counts.synchronizations++;
    wait_for_device(current_device);
    return SUCCESS;
}

// Queries report that the work is done, but order nothing: CuPy polls events on its own, and a card may say no.
Status cudaStreamQuery(Stream *handle) {
    return SUCCESS;
}

Status cudaEventQuery(Event *event) {
    return SUCCESS;
}
