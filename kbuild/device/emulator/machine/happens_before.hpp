// The data of the race detector: when each access happened, and which accesses a thread is ordered
// after.
//
// Each cluster has one logical clock, which advances whenever one of its threads synchronises. An
// access is recorded in shadow memory as an Epoch: its thread, and the time on that clock. A later
// access races with it, unless the later thread's VectorClock covers that epoch.
#pragma once

#include <atomic>
#include <deque>
#include <unordered_map>
#include <vector>

#include "abi.hpp"

// Which thread made an access, of what kind, and when.
struct Epoch {
  u64 cluster : 24;  // Clusters count from 1, so an epoch of all zeros means "no access".
  u64 thread : 13;   // The thread's index in its cluster.
  u64 order : 2;     // weak, strong, strong | block_scope, or async_order.
  u64 is_write : 1;
  u64 time : 24;
};
// The `time` of a copy's write that its thread has not yet waited for. Nothing is ordered after it.
constexpr u32 in_flight = (1 << 24) - 1;
// The `order` of an access by an AsyncOp. The epoch's `time` then holds the operation's id.
constexpr u32 async_order = 2;

// An operation on shared memory that goes on after its instruction: a bulk copy, a cp.async, an
// st.async or a group of wgmmas. Only a thread that is ordered after its completion may use the
// same memory.
struct AsyncOp {
  const char* description;  // As a fault's message shows it.
  // If `mbarrier` is not 0, the operation completes with this phase of the mbarrier with that id.
  u32 mbarrier = 0;
  u32 phase = 0;
  // Otherwise it completes before each of these waits. A warpgroup's four warps each have one.
  Epoch waits[4] = {};
};

// The accesses that are remembered for one granule of memory.
struct ShadowCell {
  enum Slot {
    // A strong write does not replace a weak one here, which later strong accesses may race with.
    last_write,
    // The latest of the other accesses since that write.
    latest_access,
    // Of the rest, the one that a later write is least likely to be ordered after.
    kept_access,
    slot_count,
  };
  Epoch epochs[slot_count];
  u16 sites[slot_count];
  std::atomic<bool> is_locked;
};

struct FenceLog;
struct ReleaseLog;

// The set of accesses that happen before some point in a thread.
//
// A flat vector with a time for every thread of the grid would be too large to copy. So a clock is
// a node in a graph: it covers all that its parents cover, and what its own fields add. A node is
// never changed once another thread can see it.
struct VectorClock {
  const VectorClock* parents[2] = {};

  // An acquire adds the first `release_count` releases at one address.
  const ReleaseLog* release_log = nullptr;
  u32 release_count = 0;

  // A barrier adds what thread `first_thread + i` of `cluster` did before `times[i]`.
  u32 cluster = 0;
  u32 first_thread = 0;
  std::vector<u32> times;

  // An mbarrier also adds the AsyncOps that complete with its first `completed_phases` phases.
  u32 mbarrier = 0;
  u32 completed_phases = 0;
};

// What a thread was ordered after when it executed a fence.
struct Fence {
  u32 thread;
  u32 time;
  u32 warp_sync_time;
  u32 block_sync_time;
  bool is_device_scope;  // Other clusters can synchronise with it.
  const VectorClock* clock;
};

// The fences of one cluster, in order. The log outlives its cluster, because threads of later
// clusters may acquire them.
struct FenceLog {
  u32 cluster;
  std::deque<Fence> fences;
  std::deque<VectorClock> clocks;  // All of the cluster's nodes, since a fence may point to any.
};

// The strong writes to one address, in order.
struct ReleaseLog {
  // A strong write publishes all the fences that its cluster has executed so far.
  struct Release {
    const FenceLog* fence_log;
    u32 fence_count;
  };
  std::vector<Release> releases;
  std::unordered_map<u32, std::vector<u32>> indices_by_cluster;
};
