// The runtime is compiled as one unit, so that its checks can be inlined into each other.
#include "counts.cpp"
#include "faults.cpp"
#include "memory.cpp"
#include "order.cpp"
#include "rounding.cpp"
#include "scheduler.cpp"
#include "sync.cpp"
