// The data of the race detector: when each access happened, and which accesses a thread is ordered
// after.
//
// Each cluster has one logical clock, which advances whenever one of its threads synchronises. An
// access is recorded in shadow memory as an Epoch: its thread, and the time on that clock. A later
// access races with it, unless the later thread's VectorClock covers that epoch.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <unordered_map>
#include <vector>

#include "abi.hpp"

// Which thread made an access, of what kind, and when.
struct Epoch {
  u64 cluster : 24;  // Clusters count from 1, so an epoch of all zeros means "no access".
  u64 thread : 13;   // The thread's index in its cluster.
  u64 order : 3;     // weak, strong with its scope, or async_order.
  u64 is_write : 1;
  u64 time : 23;
};
// Builds an epoch in a register. A compiler would store its fields one by one, and then stall on
// loading the whole.
inline Epoch make_epoch(u64 cluster, u64 thread, u64 order, bool is_write, u64 time) {
  return bit_cast<Epoch>((cluster & 0xffffff) | thread << 24 | order << 37 | u64{is_write} << 40 |
                         time << 41);
}
// The `time` of a copy's write that its thread has not yet waited for. Nothing is ordered after it.
constexpr u32 in_flight = (1 << 23) - 1;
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

// Returns a site as a ShadowCell holds it. In a huge kernel, the later sites all share one number.
inline u16 cell_site(u32 site) { return site < 0xffff ? site : 0xffff; }

// The threads that a fence or a strong access can synchronise with. There is one GPU, so .sys is
// the same as .gpu.
enum class Scope : u8 { none, block, cluster, device };

inline Scope scope_of(u32 order) {
  if (order & block_scope) return Scope::block;
  return order & cluster_scope ? Scope::cluster : Scope::device;
}

struct ReleaseLog;

// The set of accesses that happen before some point in a thread.
//
// A flat vector with a time for every thread of the grid would be too large to copy. So a clock is
// a node in a graph: it covers all that its parents cover, and what its own fields add. A node is
// never changed once another thread can see it, apart from the marks of a search.
struct VectorClock {
  enum Kind : u8 { join, barrier, fence, observation };
  Kind kind = join;
  Scope acquire_scope = Scope::none;  // Of a fence, or of the read that made an observation.
  Scope release_scope = Scope::none;  // Of a fence.
  Reach reach = Reach::all_memory;    // It adds nothing to its parents for any other access.
  bool is_sequential = false;
  bool can_release = false;  // It or an ancestor has something for a strong write to publish.
  mutable u16 visited_states = 0;
  mutable u64 last_search = 0;
  const VectorClock* parents[2] = {};

  // Where and when it was made. It cannot cover an access that is later than that.
  u32 cluster = 0;
  u32 time = 0;
  u64 earlier_releases = 0;  // In the whole launch.

  // A barrier adds what thread `thread + i` did before `times[i]`. An mbarrier also adds the
  // AsyncOps that complete with its first `completed_phases` phases.
  u32 thread = 0;
  std::vector<u32> times;
  u32 mbarrier = 0;
  u32 completed_phases = 0;

  // A fence adds what `thread` did before `time`, and what its warp and its block did before they
  // last synchronised. One that merges the fences of a block has `times`, as a barrier does.
  u32 warp_sync_time = 0;
  u32 block_sync_time = 0;

  // An observation is a strong read by `thread`. It adds the write whose value it got. Once it is
  // acquired, it also adds what the releases from `first_release` to `end_release` publish.
  u64 address = 0;
  Epoch observed_write = {};
  const ReleaseLog* release_log = nullptr;
  u32 first_release = 0;
  u32 end_release = 0;
};

// For each Reach, the time before which a thread has released such accesses.
using TimeByReach = std::array<u32, reach_count>;

// What the threads that arrive at an mbarrier, or at the cluster's barrier, have released. For each
// Reach it has a time for every thread of the cluster, or is empty if that would add nothing.
using Arrivals = std::array<std::vector<u32>, reach_count>;

// A fence.proxy.async.
struct ProxyFence {
  Epoch epoch;
  u32 spaces;
  const VectorClock* clock;  // All that it is ordered after.
};

// The nodes that one cluster has made. They outlive it if threads of later clusters may reach them.
struct ClockStore {
  std::deque<VectorClock> clocks;
  bool is_published = false;
  std::deque<ProxyFence> proxy_fences;
  // A fence of any cluster, and the thread of this one that was last found to be ordered after it.
  std::pair<const ProxyFence*, u32> last_used_fence;
};

// A strong write. It publishes what came before each release fence in its thread's clock.
struct Release {
  const VectorClock* clock;
  u32 cluster;
  u32 thread;
  u64 number;  // Among all the releases of the launch.
};

// The releases at one address, in order.
struct ReleaseLog {
  std::vector<Release> releases;
  std::unordered_map<u32, std::vector<u32>> indices_by_cluster;
  // A read observes those from here on: atomics continue a release sequence, and a store ends it.
  u32 sequence_start = 0;
  // The search that last followed these, and the range that it followed.
  mutable u64 last_search = 0;
  mutable u32 searched[2] = {};
};

// When a cluster made one of its releases.
struct ReleaseTime {
  u32 time;
  u64 number;
};

// A node that a search has reached, and how.
struct SearchStep {
  const VectorClock* node;
  Scope acquired = Scope::none;  // The widest acquire fence since the path last crossed a release.
  Scope needed = Scope::none;    // After it has crossed one, the release fence that it looks for.
  bool is_unacquired = false;    // It crossed that release with no acquire.
  bool is_after_threadfence = true;  // These two are those of an UnacquiredOrder.
  u32 read_time = 0;
};

// How an access is ordered before a thread, if a relaxed read is allowed to stand for an acquire.
struct UnacquiredOrder {
  bool exists = false;
  bool is_after_threadfence = true;  // Each release that is not acquired had a `sequential` fence.
  u32 read_time = 0;                 // Of the relaxed read, if the thread's own cluster made it.
};
