// One translation unit, so that one compile builds the runtime.
#include "faults.c"
#include "fibers.c"
#include "memory.c"
#include "scheduler.c"
