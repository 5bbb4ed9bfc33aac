/* A stand-in for libcuda.so.1, on the GPUs of facts.h. It numbers only the cards that it can use. */
#include "facts.h"
#include <sys/mman.h>

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };

static struct device visible[CARDS];
static int count;
static __thread struct device *current;

static void add_named(const char *word, struct device *usable, int usable_count) {
    char uuid[64];
    if (*word >= '0' && *word <= '9') {
        if (atoi(word) < usable_count) visible[count++] = usable[atoi(word)];
        return;
    }
    for (int card = 0; card < fact(HOST, "count", 0); card++) {
        for (int slice = -1; slice < SLOTS; slice++) {
            uuid_of((struct device){card, slice}, uuid, sizeof uuid);
            if (!strncmp(uuid, word, strlen(word)) && !fact(card, "hidden_from_cuda", 0))
                return (void)(visible[count++] = (struct device){card, slice});
        }
    }
}

int cuInit(unsigned flags) {
    struct device usable[CARDS];
    int usable_count = 0;
    wait_while(HOST, "cuda_hang");
    if (!getenv("CUDA_VISIBLE_DEVICES")) wait_while(HOST, "cuda_hang_unmasked");
    usleep(fact(HOST, "cuda_milliseconds", 0) * 1000);
    if (fact(HOST, "cuda_init", 0)) return -fact(HOST, "cuda_init", 0);
    if (getenv("FAKE_CUDA_ERROR")) return atoi(getenv("FAKE_CUDA_ERROR"));
    if (count) return 0;
    for (int card = 0; card < fact(HOST, "count", 0); card++) {
        if (!fact(card, "handle", 0) && !fact(card, "hidden_from_cuda", 0) && !fact(card, "slices", 0))
            usable[usable_count++] = (struct device){card, -1};
    }
    char *mask = getenv("CUDA_VISIBLE_DEVICES"), *rest = mask ? strdup(mask) : NULL, *word;
    if (!mask) memcpy(visible, usable, sizeof *usable * (count = usable_count));
    while ((word = strsep(&rest, ",")) && *word && count < CARDS) add_named(word, usable, usable_count);
    return count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *out) { return *out = count, 0; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, ordinal < count ? 0 : INVALID_DEVICE; }

int cuDeviceGetUuid_v2(unsigned char out[16], int ordinal) {
    char uuid[64], *digits = uuid + 4;
    uuid_of(visible[ordinal], uuid, sizeof uuid);
    for (int byte = 0; byte < 16; byte++, digits += 2) sscanf(digits += *digits == '-', "%2hhx", &out[byte]);
    return 0;
}

int cuDevicePrimaryCtxRetain(struct device **out, int ordinal) { return *out = &visible[ordinal], 0; }
int cuCtxSetCurrent(struct device *context) { return current = context, 0; }

/* A process has one allocation, which is a file. Its handle opens only on the same card. */
struct handle { int card, pid; char rest[56]; };

static int map(struct handle handle, size_t size, char **out) {
    char name[32], path[PATH];
    if (!current) return INVALID_CONTEXT;
    if (handle.card != current->card) return INVALID_DEVICE;
    snprintf(name, sizeof name, "allocation-%d", handle.pid);
    int file = open(path_of(path, handle.card, name), O_RDWR | O_CLOEXEC | (size ? O_CREAT : 0), 0600);
    if (file < 0 || (size && ftruncate(file, size))) return INVALID_VALUE;
    *out = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return close(file), *out == MAP_FAILED;
}

int cuIpcGetMemHandle(struct handle *out, char *memory) { return *out = (struct handle){current ? current->card : 0, getpid()}, 0; }
int cuMemAlloc_v2(char **out, size_t size) { return map((struct handle){current ? current->card : 0, getpid()}, size, out); }
int cuIpcOpenMemHandle_v2(char **out, struct handle handle, unsigned flags) { return map(handle, 0, out); }
int cuMemcpyHtoD_v2(char *to, const char *from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoH_v2(char *to, const char *from, size_t size) { return memcpy(to, from, size), 0; }
int cuIpcCloseMemHandle(char *memory) { return 0; }
int cuCtxSynchronize(void) { return 0; }

/* Not in CUDA: it tells the stand-in for PyTorch whose facts to write. */
int stand_in_card(void) { return visible[0].card; }
