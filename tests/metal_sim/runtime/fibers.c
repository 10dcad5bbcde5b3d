// Gives each GPU thread a stack. Switching is then _setjmp and _longjmp, with no system call.
#include <stddef.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "runtime.h"

enum { STACK_BYTES = 256 * 1024, GUARD_BYTES = 64 * 1024, CACHE_LINE = 64 };

static ucontext_t creator;
static jmp_buf* new_start;
static void (*new_body)(void);

// Never returns, so `start` stays valid, and each jump to it runs the body afresh.
static void park(void) {
  void (*volatile body)(void) = new_body;
  if (!_setjmp(*new_start)) setcontext(&creator);
  body();
}

void prepare_fiber(jmp_buf start, unsigned index, void (*body)(void)) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* guard = mmap(NULL, STACK_BYTES + 2 * GUARD_BYTES, PROT_NONE, flags, -1, 0);
  char* stack = guard + GUARD_BYTES;
  if (guard == MAP_FAILED || mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE)) {
    __sim_fault("no memory for a thread's stack");
  }

  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  context.uc_stack.ss_size = STACK_BYTES - index % __SIM_LANES * 7 * CACHE_LINE;
  context.uc_link = NULL;
  makecontext(&context, park, 0);

  new_start = (jmp_buf*)start;
  new_body = body;
  swapcontext(&creator, &context);
}
