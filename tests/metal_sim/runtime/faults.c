// The runtime's entry point, and every way in which a launch can end early.
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "runtime.h"

static const int CRASH_SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
enum { CRASH_SIGNAL_COUNT = sizeof CRASH_SIGNALS / sizeof *CRASH_SIGNALS };

static Dispatch* reporting_to;
static jmp_buf abandon;
static pthread_t launching_thread;
static struct sigaction previous_actions[CRASH_SIGNAL_COUNT];
static stack_t previous_signal_stack;
static char signal_stack[128 * 1024];

void __sim_fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(reporting_to->fault, MESSAGE_BYTES, format, arguments);
  va_end(arguments);
  const unsigned* position = running_thread_position();
  if (position && length < MESSAGE_BYTES) {
    snprintf(reporting_to->fault + length, MESSAGE_BYTES - length, ", in thread (%u, %u, %u)",
             position[0], position[1], position[2]);
  }
  reporting_to->fault_line = __sim_line;
  _longjmp(abandon, 1);
}

void __sim_endless_loop(void) {
  __sim_fault("endless loop: over %ld iterations in one threadgroup", reporting_to->loop_limit);
}

// The checks of clang's -fsanitize call these. Their first argument starts with a location.
typedef struct {
  const char* file;
  unsigned line, column;
} Location;

void __ubsan_handle_out_of_bounds_abort(const Location* at, long index) {
  __sim_line = at->line;
  __sim_fault("out of bounds: array index %d", (int)index);
}

void __ubsan_handle_local_out_of_bounds_abort(void) {
  __sim_line = 0;
  __sim_fault("out of bounds: access through a thread pointer");
}

void __ubsan_handle_divrem_overflow_abort(const Location* at) {
  __sim_line = at->line;
  __sim_fault("integer division by zero");
}

void __ubsan_handle_shift_out_of_bounds_abort(const Location* at, long value, long count) {
  __sim_line = at->line;
  __sim_fault("shift out of range: by %d bits", (int)count);
}

static void release_signals(void) {
  for (int i = 0; i < CRASH_SIGNAL_COUNT; i++) {
    sigaction(CRASH_SIGNALS[i], &previous_actions[i], NULL);
  }
}

static void on_crash(int number) {
  if (pthread_equal(pthread_self(), launching_thread)) {
    __sim_fault("crash: signal %d, from a stray thread pointer or too much thread memory", number);
  }
  // Not the kernel's doing: the instruction runs again, under the handler that was there before.
  release_signals();
}

static void catch_signals(void) {
  struct sigaction action = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK | SA_NODEFER};
  stack_t stack = {.ss_sp = signal_stack, .ss_size = sizeof signal_stack};
  launching_thread = pthread_self();
  sigaltstack(&stack, &previous_signal_stack);
  for (int i = 0; i < CRASH_SIGNAL_COUNT; i++) {
    sigaction(CRASH_SIGNALS[i], &action, &previous_actions[i]);
  }
}

// Leaves a message in `launched->fault` if the kernel did something wrong.
void __sim_run(Dispatch* launched) {
  reporting_to = launched;
  bind_buffers(launched);
  catch_signals();
  if (!_setjmp(abandon)) run_grid(launched);
  release_signals();
  sigaltstack(&previous_signal_stack, NULL);
}
