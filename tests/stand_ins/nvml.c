/* A stand-in for libnvidia-ml.so.1, on the GPUs of facts.h. */
#include "facts.h"
#include <glob.h>
#include <signal.h>
#include <sys/file.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, XID = 8, NO_ATTACH = 2, RECOVERY_ACTION = 230 };

static struct device devices[CARDS][SLOTS + 1];

/* An open card is a shared lock on its file "open". A reset needs the exclusive one. */
static int open_cards[CARDS], may_attach = 1;
static void attach(int card) {
    char path[PATH];
    if (!open_cards[card]) flock(open_cards[card] = open(path_of(path, card, "open"), O_CREAT | O_CLOEXEC, 0666), LOCK_SH);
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

int nvmlInitWithFlags(unsigned flags) {
    wait_while(HOST, "hang");
    may_attach = !(flags & NO_ATTACH) || !fact(HOST, "opens_only_all", 0);
    for (int card = 0; !(flags & NO_ATTACH) && card < fact(HOST, "count", 0); card++) attach(card);
    return -fact(HOST, "init", 0);
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "stand-in"), 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { return reading(fact(HOST, "count", 0), out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned card, struct device **out) {
    wait_while(card, "handle_hang");
    long error = may_attach ? -fact(card, "handle", 0) : NOT_FOUND;
    return error ? error : (attach(card), handle(card, -1, out));
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, struct device **out) {
    unsigned card;
    return sscanf(address, "00000000:A%X:", &card) == 1 ? nvmlDeviceGetHandleByIndex_v2(card, out) : NOT_FOUND;
}

int nvmlDeviceGetUUID(struct device *d, char *out, unsigned size) { return uuid_of(*d, out, size), 0; }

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

int nvmlDeviceGetGpuInstanceId(struct device *d, unsigned *out) { return d->slice < 0 ? NOT_SUPPORTED : reading(d->slice + 1, out); }
int nvmlDeviceGetComputeInstanceId(struct device *d, unsigned *out) { return d->slice < 0 ? NOT_SUPPORTED : reading(0, out); }
int nvmlDeviceGetComputeMode(struct device *d, unsigned *out) { return reading(fact(d->card, "mode", 0), out); }
int nvmlDeviceGetPersistenceMode(struct device *d, unsigned *out) { return reading(fact(d->card, "persistent", 1), out); }

/* "cores" is the mask's first word. */
int nvmlDeviceGetCpuAffinity(struct device *d, unsigned words, unsigned long *out) {
    memset(out, 0, words * sizeof *out);
    return (*out = fact(d->card, "cores", 0)) ? 0 : NOT_SUPPORTED;
}

struct field { unsigned id, scope; int64_t times[2]; unsigned type, result; uint64_t value; };
int nvmlDeviceGetFieldValues(struct device *d, int count, struct field *fields) {
    for (struct field *f = fields; f < fields + count; f++) {
        *f = (struct field){f->id, .type = 1, .result = f->id == RECOVERY_ACTION ? 0 : NOT_SUPPORTED};
        f->value = fact(d->card, "recovery", 0);
    }
    return 0;
}

/* "pid.123" is the memory of process 123, and counts while that process lives. */
struct process { unsigned pid; uint64_t memory; unsigned instances[2]; };
static unsigned list_processes(int card, struct process *out, unsigned room) {
    char path[PATH];
    glob_t files;
    unsigned count = 0;
    if (glob(path_of(path, card, "pid.*"), 0, NULL, &files)) return 0;
    for (char **file = files.gl_pathv; *file && count < room; file++) {
        unsigned pid = atoi(strrchr(*file, '.') + 1);
        if (!kill(pid, 0)) out[count++] = (struct process){pid, fact(HOST, strrchr(*file, '/') + 1, 0)};
    }
    return globfree(&files), count;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct device *d, unsigned *count, struct process *out) {
    struct process all[CARDS];
    unsigned room = *count;
    if ((*count = list_processes(d->card, all, CARDS)) > room) return TOO_SMALL;
    if (*count) memcpy(out, all, *count * sizeof *all);
    return 0;
}

int nvmlDeviceGetUtilizationRates(struct device *d, unsigned out[2]) {
    wait_while(d->card, "hang");
    out[1] = 0;
    return d->slice >= 0 ? NOT_SUPPORTED : reading(fact(d->card, "busy", 0), out);
}

struct memory { unsigned version; uint64_t total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(struct device *d, struct memory *out) {
    struct process all[CARDS];
    *out = (struct memory){0, fact(HOST, "total", d->slice < 0 ? 8000 : 1000), 100, 0, fact(d->card, "used", 500)};
    for (unsigned left = list_processes(d->card, all, CARDS); left--;) out->used += all[left].memory;
    out->free = out->total - out->reserved - out->used;
    return -fact(d->card, "memory", fact(d->card, "memory_v2", 0));
}

int nvmlDeviceGetMemoryInfo(struct device *d, uint64_t out[3]) {
    struct memory m;
    nvmlDeviceGetMemoryInfo_v2(d, &m);
    memcpy(out, (uint64_t[]){m.total, m.free, m.used + m.reserved}, 3 * sizeof *out);
    return -fact(d->card, "memory", 0);
}

int nvmlDeviceGetTemperature(struct device *d, int sensor, unsigned *out) { return reading(50 + d->card + sensor, out); }
int nvmlDeviceGetPowerUsage(struct device *d, unsigned *out) { return reading(75500 + d->card * 1000, out); }

/* A set holds one card. "xid" is reported once, and then removed. "xid_slice" is the slice that it names. */
int nvmlEventSetCreate(struct device ***out) { return !(*out = calloc(1, sizeof **out)); }
int nvmlEventSetFree(struct device **set) { free(set); return 0; }

int nvmlDeviceRegisterEvents(struct device *d, uint64_t types, struct device **set) {
    *set = d;
    return types == XID ? -fact(d->card, "events", 0) : NOT_SUPPORTED;
}

struct event { struct device *device; uint64_t type, data; unsigned instances[2]; };
int nvmlEventSetWait_v2(struct device **set, struct event *out, unsigned timeout_ms) {
    char path[PATH];
    long xid = fact((*set)->card, "xid", 0), slice = fact((*set)->card, "xid_slice", -1);
    if (!xid) return usleep(timeout_ms * 1000), TIMEOUT;
    *out = (struct event){*set, XID, xid, {slice < 0 ? -1 : slice + 1, slice < 0 ? -1 : 0}};
    return unlink(path_of(path, (*set)->card, "xid"));
}
