/* A stand-in for libnvidia-ml.so.1 and libcuda.so.1. STANDIN_* variables describe the machine: see driver.py. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, ABSENT = 6, TOO_SMALL = 7, HANG = -1, CRASH = -2 };
#define MEBI(n) ((uint64_t)(n) << 20)

/* A handle is 1 + the GPU's index, plus 100 for each MIG slot past the parent. */
typedef uintptr_t handle;
#define GPU(h) ((int)((h) % 100) - 1)
#define SLOT(h) ((int)((h) / 100))

static const char *text(const char *name, int gpu) {
    char key[64];
    snprintf(key, sizeof key, gpu < 0 ? "STANDIN_%s" : "STANDIN_%s_%d", name, gpu);
    return getenv(key) ? getenv(key) : "0";
}
static long number(const char *name, int gpu) { return atol(text(name, gpu)); }
static int start(const char *name) {
    int code = number(name, -1);
    while (code == HANG) sleep(1);
    if (code == CRASH) raise(SIGSEGV);
    return code;
}
static int slices(int gpu) { return number("MIG", gpu); }
static uint64_t total(handle h) { return MEBI(number("TOTAL", GPU(h))) / (SLOT(h) ? slices(GPU(h)) : 1); }

int nvmlInitWithFlags(unsigned flags) { return start("NVML_INIT"); }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned room) { strncpy(out, text("VERSION", -1), room); return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = number("CUDA", -1); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = number("COUNT", -1); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) { *out = index + 1; return number("LOST", index); }
int nvmlDeviceGetName(handle h, char *out, unsigned room) { strncpy(out, text("NAME", GPU(h)), room); return OK; }
int nvmlDeviceGetUUID(handle h, char *out, unsigned room) {
    const char *prefix = number("BARE_UUID", -1) ? "" : SLOT(h) ? "MIG-" : "GPU-";
    snprintf(out, room, "%s%04x0000-0000-0000-0000-000000000000", prefix, (unsigned)h);
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(handle h, int *major, int *minor) {
    *major = number("SM", GPU(h)) / 10;
    *minor = number("SM", GPU(h)) % 10;
    return OK;
}
int nvmlDeviceGetMigMode(handle h, unsigned *now, unsigned *pending) {
    *now = *pending = 1;
    return slices(GPU(h)) ? OK : UNSUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(handle h, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(handle h, unsigned slot, handle *out) {
    *out = h + 100 * (slot + 1);
    return (int)slot < slices(GPU(h)) ? OK : ABSENT;
}
int nvmlDeviceGetMemoryInfo(handle h, struct { uint64_t total, free, used; } *out) {
    if (number("UNIFIED", GPU(h))) return UNSUPPORTED;
    if (slices(GPU(h)) && !SLOT(h)) return NO_PERMISSION;
    out->total = total(h);
    out->used = MEBI(number("USED", GPU(h)) + number("RESERVED", -1));
    out->free = out->total - out->used;
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(handle h, struct { unsigned version; uint64_t total, reserved, free, used; } *out) {
    uint64_t first[3];
    int code = number("OLD_API", -1) ? 13 : nvmlDeviceGetMemoryInfo(h, (void *)first);
    out->total = first[0], out->free = first[1], out->reserved = MEBI(number("RESERVED", -1));
    out->used = first[2] - out->reserved;
    return code;
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(handle h, unsigned *count, struct { unsigned pid; uint64_t bytes; } *out) {
    *count = number("DISPLAY", GPU(h)) > 0;
    if (!*count) return OK;
    if (!out) return TOO_SMALL;
    out->pid = number("DISPLAY", GPU(h));
    out->bytes = MEBI(4);
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(handle h, unsigned *count, struct { unsigned pid; uint64_t bytes; } *out) {
    *count = number("USED", GPU(h)) > 0;
    if (!*count) return OK;
    if (!out) return TOO_SMALL;
    out->pid = number("HOLDER", -1);
    out->bytes = MEBI(number("USED", GPU(h)));
    return OK;
}

int nvmlDeviceGetTotalEccErrors(handle h, int kind, int counter, uint64_t *out) { *out = number("ECC", GPU(h)); return OK; }
int nvmlDeviceGetRemappedRows(handle h, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *pending = number("REMAP_PENDING", GPU(h)), *failed = number("REMAP_FAILED", GPU(h));
    return OK;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(handle h, uint64_t *out) {
    static int samples;
    *out = number("SLOWED", GPU(h)) | (samples++ < number("WAKING_SAMPLES", -1) ? 8 : 0);
    return OK;
}
int nvmlDeviceGetComputeMode(handle h, int *out) { *out = number("MODE", GPU(h)); return OK; }

static handle exposed[16];
static int exposed_count;

int cuInit(unsigned flags) {
    int code = start("CUDA_INIT");
    const char *order = getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : text("ORDER", -1);
    for (char *rest; *order; order = rest + (*rest == ',')) {
        int gpu = strtol(order, &rest, 10);
        if (rest == order || gpu < 0 || gpu >= number("COUNT", -1)) break;
        if (!number("LOST", gpu) && slices(gpu) >= 0) exposed[exposed_count++] = gpu + 1 + (slices(gpu) ? 100 : 0);
    }
    return code ? code : exposed_count ? OK : 100;
}
int cuGetErrorString(int code, const char **out) { *out = "stand-in error"; return OK; }
int cuDriverGetVersion(int *out) { *out = number("COMPAT", -1) ? number("COMPAT", -1) : number("CUDA", -1); return OK; }
int cuDeviceGetCount(int *out) { *out = exposed_count; return OK; }
int cuDeviceGet(int *out, int ordinal) { *out = exposed[ordinal]; return OK; }
int cuDeviceGetName(char *out, int room, int device) { return nvmlDeviceGetName(device, out, room); }
int cuDeviceTotalMem_v2(size_t *out, int device) { *out = total(device) - MEBI(number("RESERVED", -1)); return OK; }
int cuDeviceGetUuid(unsigned char *out, int device) {
    memset(out, 0, 16);
    out[0] = device >> 8, out[1] = device;
    return OK;
}
int cuDeviceGetAttribute(int *out, int attribute, int device) {
    int sm = number("SM", GPU(device));
    *out = attribute == 75 ? sm / 10 : attribute == 76 ? sm % 10 : attribute == 18 && number("UNIFIED", GPU(device));
    return OK;
}
int nvmlShutdown(void) { return 0; }
