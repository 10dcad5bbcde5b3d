// Checks every access to device, constant and threadgroup memory.
//
// A kernel never sees real addresses. Its pointers hold a region's number in the high bits and an
// offset in the low ones, so an overrun can never land in another buffer and pass unnoticed.
#include <string.h>

#include "runtime.h"

enum { MAX_VARIABLES = 64, FIRST_BUFFER = 0x4000, FIRST_VARIABLE = 0x5000, REGION_SHIFT = 48 };

// Offsets count from the middle of a region's range, so that negative ones stay inside it.
static const uint64_t ORIGIN = 1ul << (REGION_SHIFT - 1);

static Region* buffers;
static unsigned buffer_count;
static Region variables[MAX_VARIABLES];
static char threadgroup_memory[THREADGROUP_BYTES];
static uint64_t threadgroup_bytes_used;

unsigned char __sim_poison;

void bind_buffers(const Dispatch* dispatch) {
  buffers = dispatch->buffers;
  buffer_count = dispatch->buffer_count;
  __sim_poison = dispatch->poison;
  memset(variables, 0, sizeof variables);
  threadgroup_bytes_used = 0;
}

void poison_threadgroup_memory(void) {
  memset(threadgroup_memory, __sim_poison, threadgroup_bytes_used);
}

static uint64_t start_of(uint64_t number, const Region* region) {
  return (number << REGION_SHIFT) + ORIGIN + region->skew;
}

unsigned long __sim_buffer(int index) {
  return start_of(FIRST_BUFFER + index, &buffers[index]);
}

// The total size was checked when the kernel was compiled.
unsigned long __sim_threadgroup_variable(int index, unsigned long size, const char* name) {
  if (index >= MAX_VARIABLES) __sim_fault("the simulator holds 64 threadgroup variables at most");
  Region* region = &variables[index];
  if (!region->name) {
    char* data = memset(threadgroup_memory + threadgroup_bytes_used, __sim_poison, size);
    *region = (Region){.name = name, .data = data, .high = size, .writable = true};
    threadgroup_bytes_used += size;
  }
  return start_of(FIRST_VARIABLE + index, region);
}

static inline Region* region_of(uint64_t address) {
  uint64_t number = address >> REGION_SHIFT;
  if (number - FIRST_BUFFER < buffer_count) return &buffers[number - FIRST_BUFFER];
  if (number - FIRST_VARIABLE < MAX_VARIABLES && variables[number - FIRST_VARIABLE].name) {
    return &variables[number - FIRST_VARIABLE];
  }
  __sim_fault("out of bounds: a pointer into no buffer");
}

static inline int64_t checked_offset(
    const char* verb, const Region* region, uint64_t address, int64_t size, uint64_t alignment) {
  int64_t offset = address - start_of(address >> REGION_SHIFT, region);
  if (offset < region->low || offset + size > region->high) {
    __sim_fault("out of bounds: %s of %ld bytes at byte %ld of `%s`, which has %ld",
                verb, size, offset, region->name, region->high);
  }
  if (address & (alignment - 1)) {
    __sim_fault("misaligned: %s at byte %ld of `%s` (which starts at %lu) needs a multiple of %lu",
                verb, offset, region->name, region->skew, alignment);
  }
  return offset;
}

void* __sim_load(uint64_t address, int64_t size, uint64_t alignment) {
  Region* region = region_of(address);
  region->bytes_loaded += size;
  return region->data + checked_offset("load", region, address, size, alignment);
}

void* __sim_load_constant(uint64_t address, int64_t size, uint64_t alignment) {
  bool is_file_scope_constant = address >> REGION_SHIFT == 0;
  return is_file_scope_constant ? (void*)address : __sim_load(address, size, alignment);
}

void* __sim_store(uint64_t address, int64_t size, uint64_t alignment) {
  Region* region = region_of(address);
  if (!region->writable) __sim_fault("store to the input `%s`", region->name);
  int64_t offset = checked_offset("store", region, address, size, alignment);
  if (region->written) memset(region->written + offset, 1, size);
  return region->data + offset;
}
