// The driver's lock, its counters and the text of the last error.
#include "driver.h"
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

Counts counts;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local char last_error[2048];

int lock_driver(void) {
    return pthread_mutex_lock(&mutex);
}

void unlock_driver(int *unused) {
    pthread_mutex_unlock(&mutex);
}

void read_counts(Counts *snapshot) {
    LOCK_DRIVER();
    *snapshot = counts;
}

Status fail(Status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

const char *error_text(void) {
    return last_error;
}

// For Python, which cannot portably call a variadic function.
void set_error_text(const char *text) {
    fail(SUCCESS, "%s", text);
}

const char *cudaGetErrorName(Status status) {
    switch (status) {
    case SUCCESS:
        return "cudaSuccess";
    case INVALID_VALUE:
        return "cudaErrorInvalidValue";
    case OUT_OF_MEMORY:
        return "cudaErrorMemoryAllocation";
    case INVALID_DEVICE:
        return "cudaErrorInvalidDevice";
    case INVALID_PTX:
        return "cudaErrorInvalidPtx";
    case INVALID_HANDLE:
        return "cudaErrorInvalidResourceHandle";
    case NOT_FOUND:
        return "cudaErrorSymbolNotFound";
    case LAUNCH_FAILED:
        return "cudaErrorLaunchFailure";
    }
    return "cudaErrorUnknown";
}

const char *cudaGetErrorString(Status status) {
    return last_error;
}

Status cuGetErrorName(Status status, const char **name) {
    *name = cudaGetErrorName(status);
    return SUCCESS;
}

Status cuGetErrorString(Status status, const char **text) {
    *text = last_error;
    return SUCCESS;
}

// Unlike a card, the simulator stays usable after a fault.
Status cudaGetLastError(void) {
    return SUCCESS;
}
