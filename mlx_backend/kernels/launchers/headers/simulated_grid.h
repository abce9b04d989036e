// Runs a grid as a GPU would: 32 lanes at a time, which meet at each exchange, and with subnormal
// numbers flushed to zero. Each lane is a coroutine.
#define _XOPEN_SOURCE 700
#include <stdint.h>
#include <ucontext.h>

typedef void (*Kernel)(void* const* buffers, unsigned position);

struct Lane {
  ucontext_t context;
  bool done;
  int64_t exchanges;
  uint32_t offered[2];
  char stack[1 << 16];
};

static Lane lanes[32];
static ucontext_t scheduler;
static int current;
static bool diverged;
static Kernel kernel;
static void* const* buffers;
static unsigned first_position;

static uint32_t exchange(uint32_t bits, int distance) {
  Lane &own = lanes[current], &other = lanes[current ^ distance];
  const int64_t number = own.exchanges++;
  own.offered[number % 2] = bits;
  swapcontext(&own.context, &scheduler);
  diverged |= other.exchanges <= number;
  return other.offered[number % 2];
}

static void run_lane() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
  kernel(buffers, first_position + current);
  lanes[current].done = true;
}

// Returns whether a lane read from one that had not come to the exchange.
extern "C" bool run(Kernel which, uint32_t (**hook)(uint32_t, int), void* const* all, unsigned count) {
  kernel = which, buffers = all, *hook = exchange, diverged = false;
  for (first_position = 0; first_position < count; first_position += 32) {
    for (int number = 0; number < 32; number++) {
      Lane& lane = lanes[number];
      lane.done = first_position + number >= count, lane.exchanges = 0;
      getcontext(&lane.context);
      lane.context.uc_stack.ss_sp = lane.stack, lane.context.uc_stack.ss_size = sizeof lane.stack;
      lane.context.uc_link = &scheduler;
      makecontext(&lane.context, run_lane, 0);
    }
    for (bool busy = true; busy;) {
      busy = false;
      for (current = 0; current < 32; current++) {
        if (!lanes[current].done) busy = true, swapcontext(&scheduler, &lanes[current].context);
      }
    }
  }
  return diverged;
}
