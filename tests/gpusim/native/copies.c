// Work on device memory that is not a kernel: copies, fills, and the calls of the library stand-ins.
#include "driver.h"
#include <string.h>

// Check the bounds and the ordering of an access by the stream's current operation. Host memory always passes.
static Status check_range(const void *pointer, size_t size, const Stream *stream, Access access) {
    if (!is_device_address((u64)pointer)) {
        return SUCCESS;
    }
    Allocation *allocation = find_allocation((u64)pointer, size);
    if (!allocation) {
        return fail(INVALID_VALUE, "out of bounds: %zu bytes at %p are not inside one allocation", size, pointer);
    }
    return record_access(&allocation->history, stream, access);
}

static bool crosses_devices(const void *target, const void *source) {
    if (!is_device_address((u64)target) || !is_device_address((u64)source)) {
        return false;
    }
    const Allocation *to = find_allocation((u64)target, 0);
    const Allocation *from = find_allocation((u64)source, 0);
    return to && from && to->device != from->device;
}

static void count_copy(const void *target, const void *source, size_t size) {
    bool to_device = is_device_address((u64)target);
    bool from_device = is_device_address((u64)source);
    if (to_device && !from_device) {
        counts.uploads++;
        counts.uploaded_bytes += size;
        counts.pinned_uploads += is_pinned(source);
    } else if (from_device && !to_device) {
        counts.downloads++;
        counts.downloaded_bytes += size;
        counts.pinned_downloads += is_pinned(target);
    }
}

static Status copy(void *target, const void *source, size_t size, Stream *stream) {
    if (size == 0) {
        return SUCCESS;
    }
    // In the legacy stream, a copy between devices comes after all earlier work on both, and before all later work.
    bool orders_both_devices = is_legacy_stream(stream) && crosses_devices(target, source);
    if (orders_both_devices) {
        for (int device = 0; device < DEVICE_COUNT; device++) {
            wait_for_device(device);
        }
    }
    begin_operation(stream);
    if (orders_both_devices) {
        wait_for_stream(stream);
    }

    Status status = check_range(source, size, stream, READ);
    if (status == SUCCESS) {
        status = check_range(target, size, stream, WRITE);
    }
    if (status == SUCCESS) {
        count_copy(target, source, size);
        memmove(target, source, size);
    }
    return status;
}

// The addresses show the direction of a copy, so `kind` and the device arguments are not needed.
Status cudaMemcpyAsync(void *target, const void *source, size_t size, int kind, Stream *handle) {
    LOCK_DRIVER();
    return copy(target, source, size, find_stream(handle));
}

Status cudaMemcpy(void *target, const void *source, size_t size, int kind) {
    LOCK_DRIVER();
    Stream *stream = find_stream(NULL);
    Status status = copy(target, source, size, stream);
    // CUDA does not make the host wait for a copy within device memory.
    if (!is_device_address((u64)target) || !is_device_address((u64)source)) {
        wait_for_stream(stream);
    }
    return status;
}

Status cudaMemcpyPeerAsync(void *target, int target_device, const void *source, int source_device, size_t size,
                           Stream *handle) {
    LOCK_DRIVER();
    return copy(target, source, size, find_stream(handle));
}

Status cudaMemcpyPeer(void *target, int target_device, const void *source, int source_device, size_t size) {
    return cudaMemcpyPeerAsync(target, target_device, source, source_device, size, NULL);
}

Status cudaMemsetAsync(void *target, int value, size_t size, Stream *handle) {
    LOCK_DRIVER();
    if (size == 0) {
        return SUCCESS;
    }
    Stream *stream = find_stream(handle);
    begin_operation(stream);
    Status status = check_range(target, size, stream, WRITE);
    if (status == SUCCESS) {
        memset(target, value, size);
    }
    return status;
}

Status cudaMemset(void *target, int value, size_t size) {
    return cudaMemsetAsync(target, value, size, NULL);
}

// A stand-in works on device memory with NumPy. This gives each of its arrays the checks that a kernel would get.
Status check_library_access(const void *pointer, size_t size, bool writes, Stream *handle) {
    LOCK_DRIVER();
    if (!is_device_address((u64)pointer)) {
        return fail(INVALID_VALUE, "host pointer: %p is not device memory", pointer);
    }
    const Allocation *allocation = find_allocation((u64)pointer, size);
    if (allocation && allocation->device != current_device) {
        return fail(INVALID_VALUE, "memory of another device: %p is on device %d, but the current device is %d",
                    pointer, allocation->device, current_device);
    }
    Stream *stream = find_stream(handle);
    begin_operation(stream);
    return check_range(pointer, size, stream, writes ? WRITE : READ);
}

void count_library_launch(void) {
    LOCK_DRIVER();
    counts.launches++;
}
