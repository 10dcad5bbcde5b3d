// Runs a grid, one threadgroup at a time. Each SIMD group goes as far ahead as barriers allow,
// and each lane as far as SIMD calls allow, which is what exposes a missing barrier.
#include <stddef.h>

#include "runtime.h"

typedef enum { NEW, AT_SIMD_CALL, AT_BARRIER, FINISHED } State;

typedef struct {
  jmp_buf resume, start;
  State state;
  int line;
  uint64_t call_path;
  unsigned index;
  unsigned position[3];
} Thread;

struct __sim_attributes __sim_thread;
unsigned __sim_lane, __sim_lane_count;
int __sim_line;
uint64_t __sim_call_path;
int64_t __sim_loops_left;

// Two tables in turn, or a fast lane would overwrite what a slow one has yet to read.
static struct __sim_table tables[2];
struct __sim_table* __sim_outbox = &tables[0];
static struct __sim_table* inbox = &tables[1];

static const Dispatch* dispatch;
static Thread threads[MAX_THREADS];
static unsigned prepared_threads;
static Thread* running;
static Thread* queue[__SIM_LANES + 1]; // Ends with NULL.
static Thread** next_in_queue;
static jmp_buf scheduler;

static unsigned ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
static uint64_t volume(const unsigned size[3]) { return (uint64_t)size[0] * size[1] * size[2]; }

static void unflatten(uint64_t index, const unsigned size[3], unsigned position[3]) {
  for (int axis = 0; axis < 3; axis++) {
    position[axis] = index % size[axis];
    index /= size[axis];
  }
}

// Which of `count` items takes the given turn.
static uint64_t in_order(uint64_t turn, uint64_t count) {
  const uint64_t large_prime = 2654435761;
  if (dispatch->order == FORWARDS) return turn;
  if (dispatch->order == BACKWARDS) return count - 1 - turn;
  return (turn * large_prime + count / 2) % count;
}

const unsigned* running_thread_position(void) { return running ? running->position : NULL; }

__attribute__((noreturn)) static void run_next_lane(void) {
  running = *next_in_queue++;
  if (!running) _longjmp(scheduler, 1);
  __sim_lane = running->index % __SIM_LANES;
  _longjmp(running->state == NEW ? running->start : running->resume, 1);
}

static inline void wait_at(State state) {
  running->state = state;
  running->line = __sim_line;
  running->call_path = __sim_call_path;
  if (!_setjmp(running->resume)) run_next_lane();
  __sim_line = running->line;
  __sim_call_path = running->call_path;
}

const struct __sim_table* __sim_meet_simdgroup(void) {
  wait_at(AT_SIMD_CALL);
  return inbox;
}

void __sim_meet_threadgroup(void) { wait_at(AT_BARRIER); }

static void run_thread(void) {
  struct __sim_attributes* own = &__sim_thread;
  unsigned index = running->index;
  unflatten(index, own->threads_per_threadgroup, own->thread_position_in_threadgroup);
  for (int axis = 0; axis < 3; axis++) {
    unsigned corner = own->threadgroup_position_in_grid[axis] * dispatch->threadgroup[axis];
    running->position[axis] = corner + own->thread_position_in_threadgroup[axis];
    own->thread_position_in_grid[axis] = running->position[axis];
  }
  own->thread_index_in_threadgroup = index;
  own->thread_index_in_simdgroup = index % __SIM_LANES;
  own->simdgroup_index_in_threadgroup = index / __SIM_LANES;
  own->thread_index_in_quadgroup = index % 4;
  own->quadgroup_index_in_threadgroup = index / 4;

  __sim_line = 0;
  __sim_call_path = 0;
  dispatch->kernel();
  running->state = FINISHED;
  running->call_path = 0;
  run_next_lane();
}

static void require_same_place(Thread* a, Thread* b) {
  if (a->state == b->state && a->call_path == b->call_path) return;
  bool a_leads = a->state < b->state;
  Thread* waiting = a_leads ? a : b;
  Thread* other = a_leads ? b : a;
  const char* kind = waiting->state == AT_SIMD_CALL ? "SIMD call" : "barrier";
  running = waiting;
  __sim_line = waiting->line;
  if (other->state == FINISHED) {
    __sim_fault("divergent %s: thread %u of the group returned without it", kind, other->index);
  }
  __sim_fault("divergent %s: thread %u of the group took another path, to line %d",
              kind, other->index, other->line);
}

static void run_queue(void) {
  next_in_queue = queue;
  if (!_setjmp(scheduler)) run_next_lane();
}

// Returns once every lane has finished or reached a threadgroup barrier.
static void run_simdgroup(Thread* lanes, unsigned count) {
  __sim_lane_count = count;
  for (unsigned turn = 0; turn < count; turn++) queue[turn] = &lanes[in_order(turn, count)];
  queue[count] = NULL;
  do {
    run_queue();
    for (unsigned lane = 1; lane < count; lane++) require_same_place(lanes, &lanes[lane]);
    struct __sim_table* filled = __sim_outbox;
    __sim_outbox = inbox;
    inbox = filled;
  } while (lanes->state == AT_SIMD_CALL);
}

static void run_threadgroup(void) {
  unsigned count = volume(__sim_thread.threads_per_threadgroup);
  unsigned simdgroups = ceil_div(count, __SIM_LANES);
  __sim_thread.simdgroups_per_threadgroup = simdgroups;
  __sim_thread.quadgroups_per_threadgroup = ceil_div(count, 4);
  __sim_loops_left = dispatch->loop_limit;
  poison_threadgroup_memory();
  for (unsigned index = 0; index < count; index++) threads[index].state = NEW;
  do {
    for (unsigned turn = 0; turn < simdgroups; turn++) {
      unsigned first = in_order(turn, simdgroups) * __SIM_LANES;
      run_simdgroup(&threads[first], min(__SIM_LANES, count - first));
    }
    for (unsigned first = 0; first < count; first += __SIM_LANES) {
      require_same_place(threads, &threads[first]);
    }
  } while (threads->state == AT_BARRIER);
}

void run_grid(const Dispatch* launched) {
  dispatch = launched;
  running = NULL;
  unsigned full_size = volume(dispatch->threadgroup);
  for (; prepared_threads < full_size; prepared_threads++) {
    threads[prepared_threads].index = prepared_threads;
    prepare_fiber(threads[prepared_threads].start, prepared_threads, run_thread);
  }

  struct __sim_attributes* shared = &__sim_thread;
  shared->threads_per_simdgroup = shared->thread_execution_width = __SIM_LANES;
  shared->dispatch_simdgroups_per_threadgroup = ceil_div(full_size, __SIM_LANES);
  shared->dispatch_quadgroups_per_threadgroup = ceil_div(full_size, 4);
  for (int axis = 0; axis < 3; axis++) {
    unsigned grid = dispatch->grid[axis], size = dispatch->threadgroup[axis];
    shared->threads_per_grid[axis] = grid;
    shared->dispatch_threads_per_threadgroup[axis] = size;
    shared->threadgroups_per_grid[axis] = ceil_div(grid, size);
  }

  uint64_t groups = volume(shared->threadgroups_per_grid);
  unsigned* position = shared->threadgroup_position_in_grid;
  for (uint64_t turn = 0; turn < groups; turn++) {
    unflatten(in_order(turn, groups), shared->threadgroups_per_grid, position);
    for (int axis = 0; axis < 3; axis++) {
      // Groups at the edge of the grid are smaller.
      unsigned grid = dispatch->grid[axis], size = dispatch->threadgroup[axis];
      shared->threads_per_threadgroup[axis] = min(size, grid - position[axis] * size);
    }
    run_threadgroup();
  }
}
