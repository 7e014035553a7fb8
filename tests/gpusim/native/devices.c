// The two devices and their properties.
#include "driver.h"
#include <stdio.h>

enum {
    CUDA_VERSION = 13020,
    MULTIPROCESSORS = 132,
    THREADS_PER_MULTIPROCESSOR = 2048,
    REGISTERS_PER_BLOCK = 65536,
    CLOCK_KHZ = 1980000,
};

typedef struct {
    int major, minor;
    bool reversed;
} Device;

// Code that depends on the order of its threads gives different results on the two.
static const Device devices[DEVICE_COUNT] = {
    {.major = 9, .minor = 0, .reversed = false},
    {.major = 7, .minor = 5, .reversed = true},
};

// Values of cudaDeviceAttr.
typedef enum {
    ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
    ATTRIBUTE_MAX_BLOCK_X = 2,
    ATTRIBUTE_MAX_BLOCK_Y = 3,
    ATTRIBUTE_MAX_BLOCK_Z = 4,
    ATTRIBUTE_MAX_GRID_X = 5,
    ATTRIBUTE_MAX_GRID_Y = 6,
    ATTRIBUTE_MAX_GRID_Z = 7,
    ATTRIBUTE_DEFAULT_SHARED_BYTES = 8,
    ATTRIBUTE_WARP_SIZE = 10,
    ATTRIBUTE_REGISTERS_PER_BLOCK = 12,
    ATTRIBUTE_CLOCK_KHZ = 13,
    ATTRIBUTE_MULTIPROCESSORS = 16,
    ATTRIBUTE_THREADS_PER_MULTIPROCESSOR = 39,
    ATTRIBUTE_MAJOR = 75,
    ATTRIBUTE_MINOR = 76,
} Attribute;

// The layout of cudaDeviceProp in CUDA 13.
typedef struct {
    char name[256];
    char uuid[16];
    char luid[8];
    unsigned luid_device_node_mask;
    size_t total_bytes;
    size_t shared_bytes_per_block;
    int registers_per_block;
    int warp_size;
    size_t max_pitch;
    int max_threads_per_block;
    Dim3 max_block;
    Dim3 max_grid;
    size_t constant_bytes;
    int major, minor;
    size_t texture_alignment;
    size_t texture_pitch_alignment;
    int multiprocessors;
    char other_fields[620];
} Properties;

_Thread_local int current_device;

bool runs_in_reverse(int device) {
    return devices[device].reversed;
}

static bool exists(int device) {
    return device >= 0 && device < DEVICE_COUNT;
}

static Status invalid_device(void) {
    return fail(INVALID_DEVICE, "invalid device ordinal");
}

Status cudaDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return SUCCESS;
}

Status cudaRuntimeGetVersion(int *version) {
    *version = CUDA_VERSION;
    return SUCCESS;
}

Status cudaGetDeviceCount(int *count) {
    *count = DEVICE_COUNT;
    return SUCCESS;
}

Status cudaGetDevice(int *device) {
    *device = current_device;
    return SUCCESS;
}

Status cudaSetDevice(int device) {
    if (!exists(device)) {
        return invalid_device();
    }
    current_device = device;
    return SUCCESS;
}

Status cuCtxGetDevice(int *device) {
    return cudaGetDevice(device);
}

Status cuCtxGetCurrent(const void **context) {
    *context = &devices[current_device];
    return SUCCESS;
}

Status cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
    if (!exists(device) || !exists(peer)) {
        return invalid_device();
    }
    *can_access = false;
    return SUCCESS;
}

static int attribute_value(Attribute attribute, const Device *device) {
    switch (attribute) {
    case ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case ATTRIBUTE_MAX_BLOCK_X:
    case ATTRIBUTE_MAX_BLOCK_Y:
        return MAX_THREADS_PER_BLOCK;
    case ATTRIBUTE_MAX_BLOCK_Z:
        return MAX_BLOCK_Z;
    case ATTRIBUTE_MAX_GRID_X:
        return MAX_GRID_X;
    case ATTRIBUTE_MAX_GRID_Y:
    case ATTRIBUTE_MAX_GRID_Z:
        return MAX_GRID_YZ;
    case ATTRIBUTE_DEFAULT_SHARED_BYTES:
        return DEFAULT_SHARED_BYTES;
    case ATTRIBUTE_WARP_SIZE:
        return WARP_SIZE;
    case ATTRIBUTE_REGISTERS_PER_BLOCK:
        return REGISTERS_PER_BLOCK;
    case ATTRIBUTE_CLOCK_KHZ:
        return CLOCK_KHZ;
    case ATTRIBUTE_MULTIPROCESSORS:
        return MULTIPROCESSORS;
    case ATTRIBUTE_THREADS_PER_MULTIPROCESSOR:
        return THREADS_PER_MULTIPROCESSOR;
    case ATTRIBUTE_MAJOR:
        return device->major;
    case ATTRIBUTE_MINOR:
        return device->minor;
    }
    // Most other attributes say whether a feature is supported.
    return 0;
}

Status cudaDeviceGetAttribute(int *value, Attribute attribute, int device) {
    if (!exists(device)) {
        return invalid_device();
    }
    *value = attribute_value(attribute, &devices[device]);
    return SUCCESS;
}

Status cudaGetDeviceProperties(Properties *properties, int device) {
    if (!exists(device)) {
        return invalid_device();
    }
    *properties = (Properties){
        .total_bytes = DEVICE_MEMORY_BYTES,
        .shared_bytes_per_block = DEFAULT_SHARED_BYTES,
        .registers_per_block = REGISTERS_PER_BLOCK,
        .warp_size = WARP_SIZE,
        .max_threads_per_block = MAX_THREADS_PER_BLOCK,
        .max_block = {MAX_THREADS_PER_BLOCK, MAX_THREADS_PER_BLOCK, MAX_BLOCK_Z},
        .max_grid = {MAX_GRID_X, MAX_GRID_YZ, MAX_GRID_YZ},
        .major = devices[device].major,
        .minor = devices[device].minor,
        .multiprocessors = MULTIPROCESSORS,
    };
    snprintf(properties->name, sizeof properties->name, "Simulated sm_%d%d", properties->major, properties->minor);
    return SUCCESS;
}
