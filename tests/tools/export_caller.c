/* Two exported models in one program: "sum" adds table[index] to its state, and "wide" is a large matrix product. */
#define _DEFAULT_SOURCE
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "sum.h"
#include "wide.h"

enum { ROWS = 48, WIDTH = 128, THREADS = 3, MARK = 0x5a };

static void *sum_weights, *wide_weights, *pool;

static void *read_file(const char *path, size_t bytes) {
    void *data = malloc(bytes);
    FILE *file = fopen(path, "rb");
    assert(fread(data, 1, bytes, file) == bytes);
    fclose(file);
    return data;
}

static void state_and_errors(void) {
    int64_t index = 1;
    float total = 0;
    sum_tensor in = {&index, sizeof index, 0, {0}}, out = {&total, 0, 0, {0}};
    void *state = malloc(SUM_STATE_BYTES);
    size_t bytes;
    assert(sum_measure(NULL, &in, &out, 1, &bytes) == SUM_OK && out.bytes == sizeof total);
    void *workspace = malloc(bytes);
    assert(sum_reset(sum_weights, state) == SUM_OK);
#define RUN() sum_run(sum_weights, state, &in, &out, workspace, bytes, NULL)
    assert(RUN() == SUM_OK && total == 120);
    index = 3;
    assert(RUN() >= SUM_ERROR_INDEX && strstr(sum_error(RUN()), "Gather"));
    index = -1;
    assert(RUN() == SUM_OK && total == 150); /* the failed runs left the state alone */
    assert(sum_reset(sum_weights, state) == SUM_OK && RUN() == SUM_OK && total == 130);

    assert(sum_run(wide_weights, state, &in, &out, workspace, bytes, NULL) == SUM_ERROR_WEIGHTS);
    assert(sum_run(sum_weights, NULL, &in, &out, workspace, bytes, NULL) == SUM_ERROR_ARGUMENT);
    assert(sum_run(sum_weights, state, &in, &out, NULL, bytes, NULL) == SUM_ERROR_ARGUMENT);
    assert(sum_run(sum_weights, state, &in, &out, workspace, bytes - 1, NULL) == SUM_ERROR_MEMORY);
    assert(sum_measure(NULL, &in, &out, 0, &bytes) == SUM_ERROR_ARGUMENT);
    out.bytes--;
    assert(RUN() == SUM_ERROR_MEMORY);
    out.bytes++, in.data = NULL;
    assert(RUN() == SUM_ERROR_ARGUMENT);
    in.rank = 1;
    assert(RUN() == SUM_ERROR_SIZES);
}

static void *multiply(void *unused) {
    float x[ROWS * WIDTH], y[ROWS * WIDTH];
    wide_tensor in = {x, sizeof x, 2, {ROWS, WIDTH}}, out = {y, 0, 0, {0}};
    size_t bytes;
    assert(wide_measure(NULL, &in, &out, THREADS, &bytes) == WIDE_OK && out.bytes == sizeof y);
    char *memory = memset(malloc(bytes + 2), MARK, bytes + 2);
    for (int run = 0; run < 4; run++) {
        for (int i = 0; i < ROWS * WIDTH; i++) x[i] = (float)(i / WIDTH + run);
        assert(wide_run(wide_weights, NULL, &in, &out, memory + 1, bytes, pool) == WIDE_OK);
        for (int i = 0; i < ROWS * WIDTH; i++) assert(y[i] == x[i] * WIDTH);
    }
    assert(memory[0] == MARK && memory[bytes + 1] == MARK);
    in.shape[0] = INT64_C(1) << 62; /* whose bytes would wrap around to 0 */
    assert(wide_measure(NULL, &in, &out, 1, &bytes) == WIDE_ERROR_SIZES);
    return unused;
}

static void threads(void) {
    pool = malloc(WIDE_POOL_BYTES(THREADS));
    assert(wide_pool_start(pool, 0) == WIDE_ERROR_ARGUMENT && wide_pool_start(pool, THREADS) == WIDE_OK);
    pthread_t other;
    assert(pthread_create(&other, NULL, multiply, NULL) == 0);
    multiply(NULL);
    pthread_join(other, NULL);

    usleep(100000);
    clock_t before = clock();
    usleep(200000);
    assert(clock() - before < CLOCKS_PER_SEC / 50); /* the workers sleep */
    multiply(NULL);
    wide_pool_stop(pool);
}

int main(void) {
    sum_weights = read_file("sum.weights", SUM_WEIGHTS_BYTES);
    wide_weights = read_file("wide.weights", WIDE_WEIGHTS_BYTES);
    state_and_errors();
    threads();
    return 0;
}
