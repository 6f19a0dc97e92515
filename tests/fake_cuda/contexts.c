/* Devices and contexts. */
#include <stdio.h>

#include "fake.h"

enum { STACK_SIZE = 32, ATTRIBUTE_COUNT = 256 };
enum { UNIFIED_ADDRESSING = 41, CAPABILITY_MAJOR = 75, HAS_POOLS = 115 };

int device_count;
static Context *contexts, *primaries[MAX_DEVICES];
static size_t retained[MAX_DEVICES];
static atomic_int attributes[ATTRIBUTE_COUNT] = {
    [UNIFIED_ADDRESSING] = 1, [CAPABILITY_MAJOR] = 9, [HAS_POOLS] = 1};
static _Thread_local Context *stack[STACK_SIZE];
static _Thread_local size_t depth;

Context *current(void) { return depth ? stack[depth - 1] : NULL; }

bool is_alive(uint64_t context_id) {
    EACH (context, contexts)
        if (context->id == context_id) return true;
    return false;
}

static int check_device(int device) {
    return device >= 0 && device < device_count ? CU_SUCCESS : CU_INVALID_DEVICE;
}

static int check_context(const Context *context) {
    if (!context) return CU_INVALID_CONTEXT;
    if (context->id) return CU_SUCCESS;
    if (context == primaries[context->device]) return CU_CONTEXT_IS_DESTROYED;
    return misuse(CU_CONTEXT_IS_DESTROYED, "a destroyed context was used");
}

static int destroy(Context *context) {
    if (!context || !context->id) return CU_SUCCESS;
    wait_for_context(context->id);
    free_blocks_of(context);
    context->id = 0;
    return CU_SUCCESS;
}

void fake_set_attribute(int attribute, int value) { attributes[attribute] = value; }

API(cuDeviceGetCount, STARTED, (int *count), (count)) { return *count = device_count, 0; }

API(cuDeviceGet, STARTED, (int *out, int device), (out, device)) {
    return *out = device, check_device(device);
}

API(cuDeviceGetName, STARTED, (char *name, int size, int device), (name, size, device)) {
    snprintf(name, (size_t)size, "Fake GPU");
    return check_device(device);
}

API(cuDeviceGetUuid_v2, STARTED, (char *uuid, int device), (uuid, device)) {
    memset(uuid, 0xf0 + device, 16);
    return check_device(device);
}

API(cuDeviceTotalMem_v2, STARTED, (size_t *nbytes, int device), (nbytes, device)) {
    return *nbytes = device_size, check_device(device);
}

API(cuDeviceGetAttribute, STARTED, (int *value, int attribute, int device),
    (value, attribute, device)) {
    if (attribute <= 0 || attribute >= ATTRIBUTE_COUNT) return CU_INVALID_VALUE;
    return *value = attributes[attribute], check_device(device);
}

API(cuDevicePrimaryCtxRetain, STARTED, (Context **out, int device), (out, device)) {
    TRY(check_device(device));
    if (!primaries[device]) primaries[device] = ADD(contexts, .device = device);
    if (!primaries[device]->id) primaries[device]->id = new_id();
    retained[device]++;
    return *out = primaries[device], 0;
}

API(cuDevicePrimaryCtxRelease_v2, STARTED, (int device), (device)) {
    TRY(check_device(device));
    if (!retained[device]) return CU_INVALID_CONTEXT;
    return --retained[device] ? CU_SUCCESS : destroy(primaries[device]);
}

API(cuDevicePrimaryCtxReset_v2, STARTED, (int device), (device)) {
    return check_device(device) ?: destroy(primaries[device]);
}

API(cuDevicePrimaryCtxGetState, STARTED, (int device, unsigned *flags, int *is_active),
    (device, flags, is_active)) {
    TRY(check_device(device));
    *flags = 0;
    return *is_active = primaries[device] && primaries[device]->id, 0;
}

API(cuCtxPushCurrent_v2, STARTED, (Context *context), (context)) {
    if (!context || context != primaries[context->device]) TRY(check_context(context));
    if (depth == STACK_SIZE) return misuse(CU_INVALID_VALUE, "contexts are pushed and not popped");
    return stack[depth++] = context, 0;
}

API(cuCtxPopCurrent_v2, STARTED, (Context **out), (out)) {
    if (out) *out = current();
    return depth ? (depth--, CU_SUCCESS) : CU_INVALID_CONTEXT;
}

API(cuCtxSetCurrent, STARTED, (Context *context), (context)) {
    if (depth) depth--;
    return context ? cuCtxPushCurrent_v2_body(context) : CU_SUCCESS;
}

API(cuCtxGetCurrent, STARTED, (Context **out), (out)) { return *out = current(), 0; }

API(cuCtxCreate_v2, STARTED, (Context **out, unsigned flags, int device), (out, flags, device)) {
    TRY(check_device(device));
    return cuCtxPushCurrent_v2_body(*out = ADD(contexts, .id = new_id(), .device = device));
}

API(cuCtxCreate_v4, STARTED, (Context **out, void *options, unsigned flags, int device),
    (out, options, flags, device)) {
    return cuCtxCreate_v2_body(out, flags, device);
}

API(cuCtxDestroy_v2, STARTED, (Context *context), (context)) {
    TRY(check_context(context));
    if (context == current()) depth--;
    return destroy(context);
}

API(cuCtxGetId, STARTED, (Context *context, uint64_t *id), (context, id)) {
    TRY(check_context(context = context ?: current()));
    return *id = context->id, 0;
}

API(cuCtxGetDevice, CONTEXT, (int *device), (device)) { return *device = current()->device, 0; }

API(cuCtxGetDevice_v2, STARTED, (int *device, Context *context), (device, context)) {
    TRY(check_context(context = context ?: current()));
    return *device = context->device, 0;
}

API(cuCtxSynchronize_v2, STARTED, (Context *context), (context)) {
    TRY(check_context(context = context ?: current()));
    EACH (stream, streams) {
        if (stream->context_id == context->id && stream->capture) return check_not_captured(stream);
    }
    wait_for_context(context->id);
    after_synchronization();
    return CU_SUCCESS;
}

API(cuCtxSynchronize, CONTEXT, (void), ()) { return cuCtxSynchronize_v2_body(NULL); }

API(cuModuleLoadData, CONTEXT, (void **module, const void *image), (module, image)) {
    return CU_JIT_COMPILER_NOT_FOUND;
}
