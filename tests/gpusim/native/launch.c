// Loading modules and launching their kernels.
#define _GNU_SOURCE
#include "driver.h"
#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The name of each of gpuprox's kernels. Only these are checked for races.
// CuPy's kernels also order their accesses with warp barriers, which the check does not follow.
static const char RACE_CHECKED_KERNEL[] = "kernel";

// Values of CUfunction_attribute.
enum { FUNCTION_MAX_THREADS_PER_BLOCK = 0, FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8 };

typedef struct {
    void *library;
    int device;
} Module;

typedef struct {
    const Kernel *kernel;
    int device;
    u64 max_shared_bytes;
} Function;

// Set by driver.py. It returns the dlopen handle of the translated PTX, or sets the error text and returns NULL.
void *(*load_ptx)(const char *ptx);

Launch launch;
Position position;

static jmp_buf abandon_launch;

// This must not hold the lock, because the callback waits for Python's.
Status cuModuleLoadData(Module **module, const char *ptx) {
    void *library = load_ptx(ptx);
    if (!library) {
        return INVALID_PTX;
    }
    *module = malloc(sizeof(Module));
    **module = (Module){.library = library, .device = current_device};
    return SUCCESS;
}

// The library stays loaded, since other modules with the same code share it.
Status cuModuleUnload(Module *module) {
    free(module);
    return SUCCESS;
}

Status cuModuleGetFunction(Function **function, const Module *module, const char *name) {
    char symbol[sizeof "entry_" + strlen(name)];
    snprintf(symbol, sizeof symbol, "entry_%s", name);
    const Kernel *kernel = dlsym(module->library, symbol);
    if (!kernel) {
        return fail(NOT_FOUND, "the module has no kernel named %s", name);
    }
    *function = malloc(sizeof(Function));
    **function = (Function){.kernel = kernel, .device = module->device, .max_shared_bytes = DEFAULT_SHARED_BYTES};
    return SUCCESS;
}

Status cuFuncGetAttribute(int *value, int attribute, const Function *function) {
    *value = attribute == FUNCTION_MAX_THREADS_PER_BLOCK ? MAX_THREADS_PER_BLOCK : 0;
    return SUCCESS;
}

Status cuFuncSetAttribute(Function *function, int attribute, int value) {
    if (attribute == FUNCTION_MAX_DYNAMIC_SHARED_BYTES) {
        u64 bytes = (u64)function->kernel->static_shared_bytes + value;
        if (bytes > MAX_SHARED_BYTES) {
            return fail(INVALID_VALUE, "too much shared memory (%llu bytes) asked for", bytes);
        }
        function->max_shared_bytes = bytes;
    }
    return SUCCESS;
}

void fault(const char *format, ...) {
    char problem[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);

    Dim3 block = position.ctaid;
    Dim3 thread = position.tid;
    fail(LAUNCH_FAILED, "%s, in kernel '%s' on device %d, block (%u, %u, %u), thread (%u, %u, %u)", problem,
         launch.kernel->name, launch.device, block.x, block.y, block.z, thread.x, thread.y, thread.z);
    longjmp(abandon_launch, 1);
}

static u64 volume(Dim3 shape) {
    return (u64)shape.x * shape.y * shape.z;
}

static bool fits(Dim3 shape, Dim3 limit) {
    return volume(shape) > 0 && shape.x <= limit.x && shape.y <= limit.y && shape.z <= limit.z;
}

static Status check_launch(const Function *function, Dim3 grid, Dim3 block, u64 shared_bytes, const Stream *stream) {
    const Dim3 max_grid = {MAX_GRID_X, MAX_GRID_YZ, MAX_GRID_YZ};
    const Dim3 max_block = {MAX_THREADS_PER_BLOCK, MAX_THREADS_PER_BLOCK, MAX_BLOCK_Z};
    const char *name = function->kernel->name;

    if (!fits(grid, max_grid)) {
        return fail(INVALID_VALUE, "invalid grid (%u, %u, %u) for kernel '%s'", grid.x, grid.y, grid.z, name);
    }
    if (!fits(block, max_block) || volume(block) > MAX_THREADS_PER_BLOCK) {
        return fail(INVALID_VALUE, "invalid block (%u, %u, %u) for kernel '%s'", block.x, block.y, block.z, name);
    }
    if (shared_bytes > function->max_shared_bytes) {
        return fail(INVALID_VALUE, "too much shared memory (%llu bytes) for kernel '%s'", shared_bytes, name);
    }
    if (function->device != current_device) {
        return fail(INVALID_HANDLE, "function of another device: kernel '%s' was loaded on device %d, not %d", name,
                    function->device, current_device);
    }
    if (stream_device(stream) != current_device) {
        return fail(INVALID_HANDLE, "stream of another device: kernel '%s' is for device %d, and its stream for %d",
                    name, current_device, stream_device(stream));
    }
    return SUCCESS;
}

static Status run_grid(void) {
    if (setjmp(abandon_launch)) {
        return LAUNCH_FAILED;
    }
    Dim3 grid = position.nctaid;
    u64 blocks = volume(grid);
    for (u64 step = 0; step < blocks; step++) {
        u64 block = launch.reversed ? blocks - 1 - step : step;
        position.ctaid = (Dim3){block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        run_block();
    }
    return SUCCESS;
}

Status cuLaunchKernel(const Function *function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                      u32 block_z, u32 dynamic_shared_bytes, Stream *handle, void **arguments, void **extra) {
    LOCK_DRIVER();
    const Kernel *kernel = function->kernel;
    Dim3 grid = {grid_x, grid_y, grid_z};
    Dim3 block = {block_x, block_y, block_z};
    u64 shared_bytes = (u64)kernel->static_shared_bytes + dynamic_shared_bytes;
    Stream *stream = find_stream(handle);

    Status status = check_launch(function, grid, block, shared_bytes, stream);
    if (status != SUCCESS) {
        return status;
    }
    counts.launches++;
    begin_operation(stream);
    position = (Position){.ntid = block, .nctaid = grid};
    launch = (Launch){
        .kernel = kernel,
        .arguments = arguments,
        .stream = stream,
        .number = counts.launches,
        .device = current_device,
        .reversed = runs_in_reverse(current_device),
        .threads_per_block = volume(block),
        .shared_bytes = shared_bytes,
        .checks_races = strcmp(kernel->name, RACE_CHECKED_KERNEL) == 0,
    };
    return run_grid();
}
