// The runtime's own declarations. It runs one launch at a time, so its state is global.
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>

#include "../include/interface.h"

enum { MAX_THREADS = 1024, MAX_BUFFERS = 31, THREADGROUP_BYTES = 32768, MESSAGE_BYTES = 512 };

// `Region` and `Dispatch` are mirrored in runner.py.
typedef struct {
  const char* name;
  char* data;        // Where the kernel's pointer starts.
  int64_t low, high; // The valid offsets. Negative strides make `low` negative.
  uint64_t skew;     // How far `data` would be from an aligned address on a GPU.
  char* written;     // For an output, a flag for each byte.
  bool writable;
  uint64_t bytes_loaded;
} Region;

typedef enum { FORWARDS, BACKWARDS, SCATTERED } Order;

typedef struct {
  void (*kernel)(void);
  Region* buffers;
  int buffer_count;
  unsigned grid[3], threadgroup[3];
  Order order;
  unsigned char poison;
  int64_t loop_limit;
  int fault_line;
  char fault[MESSAGE_BYTES];
} Dispatch;

// Kept up to date by the probes that instrument.py puts in a kernel.
extern int __sim_line;
extern uint64_t __sim_call_path;
extern int64_t __sim_loops_left;

// fibers.c
void prepare_fiber(jmp_buf start, unsigned index, void (*body)(void));

// memory.c
void bind_buffers(const Dispatch* dispatch);
void poison_threadgroup_memory(void);

// scheduler.c
void run_grid(const Dispatch* dispatch);
const unsigned* running_thread_position(void);
