/* Boots a Cortex-M, and runs an export's example once. Files are the emulator's, reached by semihosting. */
#include <string.h>

#include "model.h"

enum { OPEN = 1, CLOSE = 2, WRITE = 5, READ = 6, EXIT = 0x20, READ_BINARY = 1, WRITE_BINARY = 5, UNTOUCHED = 0xA5 };

extern unsigned char data_image[], data_start[], data_end[], bss_end[], stack_top[];
extern model_tensor model_example_inputs[], model_example_outputs[];
int model_example_run(void);

static int host(int operation, uintptr_t a, uintptr_t b, uintptr_t c) {
    uintptr_t block[] = {a, b, c};
    register int r0 __asm__("r0") = operation;
    register void *r1 __asm__("r1") = block;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void transfer(int operation, const char *stem, int number, void *data, size_t bytes) {
    char name[16] = {0};
    memcpy(name, stem, 4);
    name[4] = (char)('a' + number);
    int file = host(OPEN, (uintptr_t)name, operation == READ ? READ_BINARY : WRITE_BINARY, 5);
    host(operation, file, (uintptr_t)data, bytes);
    host(CLOSE, file, 0, 0);
}

static void finish(int status) { host(EXIT, 0x20026, status, 0); }
static void fault(void) { finish(99); }

static void start(void) {
#if defined __ARM_FP && !defined WITHOUT_FPU
    *(volatile uint32_t *)0xE000ED88 |= 15 << 20;
#endif
    memcpy(data_start, data_image, data_end - data_start);
    memset(data_end, 0, bss_end - data_end);
    memset(bss_end, UNTOUCHED, (uintptr_t)stack_top - 256 - (uintptr_t)bss_end);
    for (int i = 0; i < MODEL_INPUTS; i++)
        transfer(READ, "feed", i, model_example_inputs[i].data, model_example_inputs[i].bytes);
    int status = model_example_run();
    for (int i = 0; i < MODEL_OUTPUTS; i++) {
        model_tensor *output = &model_example_outputs[i];
        transfer(WRITE, "data", i, output->data, output->bytes);
        transfer(WRITE, "size", i, output->shape, (size_t)output->rank * sizeof *output->shape);
    }
    unsigned char *deepest = bss_end;
    while (*deepest == UNTOUCHED) deepest++;
    uint32_t used[] = {bss_end - data_start, stack_top - deepest};
    transfer(WRITE, "used", 0, used, sizeof used);
    finish(status);
}

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[6])(void);
} vectors = {stack_top, {start, fault, fault, fault, fault, fault}};
