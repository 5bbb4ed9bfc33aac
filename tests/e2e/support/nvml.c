/* A stand-in for libnvidia-ml.so.1. Each fact is a file in $FAKE_GPUS that holds one number:
 * "count", "init" and, per GPU, "0.busy", "0.slices" and so on. A negative number is an error code. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, SLOTS = 7, XID = 8 };

/* slice is -1 for the card itself. */
struct device { int card, slice; };
static struct device devices[64][SLOTS + 1];

static long fact(int card, const char *name, long otherwise) {
    char path[4096];
    if (card < 0) snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPUS"), name);
    else snprintf(path, sizeof path, "%s/%d.%s", getenv("FAKE_GPUS"), card, name);
    FILE *file = fopen(path, "re");
    long value = otherwise;
    if (file && fscanf(file, "%ld", &value) != 1) value = otherwise;
    if (file) fclose(file);
    return value;
}

static int reading(long value, unsigned *out) {
    if (value < 0) return -value;
    *out = value;
    return 0;
}

static int handle(int card, int slice, struct device **out) {
    *out = &devices[card][slice + 1];
    **out = (struct device){card, slice};
    return 0;
}

int nvmlInit_v2(void) { return -fact(-1, "init", 0); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { return reading(fact(-1, "count", 0), out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned card, struct device **out) {
    long error = -fact(card, "handle", 0);
    return error ? error : handle(card, -1, out);
}

int nvmlDeviceGetUUID(struct device *d, char *out, unsigned size) {
    snprintf(out, size, "%s-c0ffee%x%x-1111-2222-3333-444444444444", d->slice < 0 ? "GPU" : "MIG", d->card, d->slice + 1);
    return 0;
}

int nvmlDeviceGetName(struct device *d, char *out, unsigned size) {
    snprintf(out, size, "Fake %ld", fact(d->card, "model", 100));
    return 0;
}

struct pci { char legacy[16]; unsigned numbers[5]; char bus_id[32]; };
int nvmlDeviceGetPciInfo_v3(struct device *d, struct pci *out) {
    memset(out, 0, sizeof *out);
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:A%X:00.0", d->card);
    return 0;
}

int nvmlDeviceGetMigMode(struct device *d, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return fact(d->card, "slices", 0) ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(struct device *d, unsigned *out) { return d ? reading(SLOTS, out) : NOT_FOUND; }

/* "slices" has a bit for each slot that is in use. */
int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned slot, struct device **out) {
    return fact(d->card, "slices", 0) >> slot & 1 ? handle(d->card, slot, out) : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(struct device *d, unsigned out[2]) {
    while (fact(d->card, "hang", 0)) usleep(20000);
    out[1] = 0;
    return d->slice >= 0 ? NOT_SUPPORTED : reading(fact(d->card, "busy", 0), out);
}

struct memory { unsigned version; uint64_t total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(struct device *d, struct memory *out) {
    *out = (struct memory){.total = fact(-1, "total", d->slice < 0 ? 8000 : 1000), .used = fact(d->card, "used", 500)};
    return -fact(d->card, "memory", 0);
}

int nvmlDeviceGetTemperature(struct device *d, int sensor, unsigned *out) { return reading(50 + d->card + sensor, out); }
int nvmlDeviceGetPowerUsage(struct device *d, unsigned *out) { return reading(75500 + d->card * 1000, out); }

/* A set holds one card. "xid" is reported once, and then removed. */
int nvmlEventSetCreate(struct device ***out) { return !(*out = calloc(1, sizeof **out)); }
int nvmlEventSetFree(struct device **set) { free(set); return 0; }
int nvmlDeviceRegisterEvents(struct device *d, uint64_t types, struct device **set) { *set = d; return types == XID ? 0 : NOT_SUPPORTED; }

struct event { struct device *device; uint64_t type, data; unsigned instances[2]; };
int nvmlEventSetWait_v2(struct device **set, struct event *out, unsigned timeout_ms) {
    char path[4096];
    long xid = fact((*set)->card, "xid", 0);
    if (!xid) return usleep(timeout_ms * 1000), TIMEOUT;
    snprintf(path, sizeof path, "%s/%d.xid", getenv("FAKE_GPUS"), (*set)->card);
    *out = (struct event){.device = *set, .type = XID, .data = xid};
    return unlink(path);
}
