/* A CUDA driver that has no device. It lets Triton load its kernels, and hands each launch to `on_launch`.
 * A device's number is its architecture, such as 90. Arguments that are not needed are not declared. */
#include <stdint.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 801 };
enum { DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97, FUNCTION_MAX_THREADS_PER_BLOCK = 0 };

void (*on_launch)(const void *configuration, void **parameters);
static char handle; /* stands for every context, module and function */

int cuLaunchKernelEx(const void *configuration, void *function, void **parameters) {
    on_launch(configuration, parameters);
    return SUCCESS;
}

/* The address of a CPU tensor serves as its address on the device. */
int cuPointerGetAttribute(uint64_t *device_pointer, int attribute, uint64_t pointer) {
    *device_pointer = pointer;
    return SUCCESS;
}

int cuDeviceGet(int *device, int number) {
    *device = number;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? (device == 90 ? 227 : 163) * 1024 : 0;
    return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute) {
    *value = attribute == FUNCTION_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
    *text = "the emulator's driver does not support this call";
    return SUCCESS;
}

#define GIVES_HANDLE(name) int name(void **result) { *result = &handle; return SUCCESS; }
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleGetFunction)

#define RETURNS(result, name) int name(void) { return result; }
RETURNS(SUCCESS, cuFuncSetAttribute)
RETURNS(SUCCESS, cuFuncSetCacheConfig)
RETURNS(SUCCESS, cuModuleUnload)

/* Triton links against these, but a plain launch does not call them. */
RETURNS(NOT_SUPPORTED, cuInit)
RETURNS(NOT_SUPPORTED, cuCtxGetDevice)
RETURNS(NOT_SUPPORTED, cuCtxGetLimit)
RETURNS(NOT_SUPPORTED, cuCtxSetCurrent)
RETURNS(NOT_SUPPORTED, cuCtxSetLimit)
RETURNS(NOT_SUPPORTED, cuDevicePrimaryCtxRetain)
RETURNS(NOT_SUPPORTED, cuDriverGetVersion)
RETURNS(NOT_SUPPORTED, cuPointerGetAttributes)
RETURNS(NOT_SUPPORTED, cuStreamIsCapturing)
