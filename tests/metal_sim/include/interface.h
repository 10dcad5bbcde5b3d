// What a compiled kernel and the runtime share. Valid as both C and C++.
#pragma once

enum { __SIM_LANES = 32, __SIM_SLOT_BYTES = 32 };

// The thread attributes, under the names that MLX puts in a signature.
struct __sim_attributes {
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threads_per_threadgroup[3];
  unsigned dispatch_threads_per_threadgroup[3];
  unsigned threadgroups_per_grid[3];
  unsigned threads_per_grid[3];
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned thread_index_in_quadgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned quadgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned quadgroups_per_threadgroup;
  unsigned dispatch_simdgroups_per_threadgroup;
  unsigned dispatch_quadgroups_per_threadgroup;
  unsigned threads_per_simdgroup;
  unsigned thread_execution_width;
};

// One value from each lane of a SIMD group.
struct __sim_table {
  __attribute__((aligned(__SIM_SLOT_BYTES))) char slots[__SIM_LANES][__SIM_SLOT_BYTES];
};

extern struct __sim_attributes __sim_thread; // Valid only as a thread starts.
extern unsigned __sim_lane;
extern unsigned __sim_lane_count; // Under 32 in the last SIMD group of an uneven threadgroup.
extern unsigned char __sim_poison;
extern struct __sim_table* __sim_outbox;

// Waits for the rest of the SIMD group, and returns what every lane put in the outbox.
const struct __sim_table* __sim_meet_simdgroup(void);
void __sim_meet_threadgroup(void);

unsigned long __sim_buffer(int index);
unsigned long __sim_threadgroup_variable(int index, unsigned long size, const char* name);

__attribute__((noreturn)) void __sim_fault(const char* format, ...);
