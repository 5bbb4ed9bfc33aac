/* The stand-in GPUs. Each fact is a file in $FAKE_GPUS that holds one number: "count", "init" and,
 * per GPU, "0.busy", "0.slices" and so on. A negative number is an error code. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CARDS = 64, SLOTS = 7, PATH = 4096, HOST = -1 };

/* slice is -1 for the card itself. */
struct device { int card, slice; };

static char *path_of(char *path, int card, const char *name) {
    if (card == HOST) snprintf(path, PATH, "%s/%s", getenv("FAKE_GPUS"), name);
    else snprintf(path, PATH, "%s/%d.%s", getenv("FAKE_GPUS"), card, name);
    return path;
}

static long fact(int card, const char *name, long otherwise) {
    char path[PATH];
    FILE *file = fopen(path_of(path, card, name), "re");
    long value = otherwise;
    if (file && fscanf(file, "%ld", &value) != 1) value = otherwise;
    if (file) fclose(file);
    return value;
}

static void wait_while(int card, const char *name) {
    while (fact(card, name, 0)) usleep(20000);
}

static void uuid_of(struct device d, char *out, unsigned size) {
    snprintf(out, size, "%s-c0ffee%x%x-1111-2222-3333-444444444444", d.slice < 0 ? "GPU" : "MIG", d.card, d.slice + 1);
}
