// The happens-before relation. happens_before.hpp describes its data.
//
// When a whole block or a whole warp synchronises, it only records the time, which
// trivially_happens_before compares. All other ordering is in the graph of vector clocks:
// - Any other barrier adds a node with the time at which each of its threads arrived.
// - An mbarrier's phase does so too, and also covers the AsyncOps that complete with it.
// - A fence saves its thread's clock in the cluster's FenceLog.
// - A strong write releases: it publishes that log's fences so far at its address.
// - A strong read acquires: it adds a node with the releases so far at its address.
#include <algorithm>
#include <unordered_set>

#include "machine.hpp"

namespace {

VectorClock& new_clock(Cluster& cluster, const VectorClock* parent) {
  VectorClock& clock = cluster.fence_log->clocks.emplace_back();
  clock.parents[0] = parent;
  return clock;
}

VectorClock& new_barrier_clock(Cluster& cluster, const VectorClock* parent, u32 first_thread,
                               std::vector<u32> times) {
  VectorClock& clock = new_clock(cluster, parent);
  clock.cluster = cluster.id;
  clock.first_thread = first_thread;
  clock.times = std::move(times);
  return clock;
}

// The next three functions look only at one node, and not at its parents.

bool barrier_covers(const VectorClock& node, Epoch epoch) {
  const u32 index = epoch.thread - node.first_thread;
  return node.cluster == epoch.cluster && index < node.times.size() &&
         epoch.time < node.times[index];
}

// Looks for a fence that comes after the access, among those that the access's cluster had
// published when the node acquired them.
bool acquire_covers(const Lane& lane, const VectorClock& node, Epoch epoch) {
  const ReleaseLog& log = *node.release_log;
  const auto found = log.indices_by_cluster.find(epoch.cluster);
  if (found == log.indices_by_cluster.end()) return false;
  const std::vector<u32>& indices = found->second;
  const auto first_unseen = std::lower_bound(indices.begin(), indices.end(), node.release_count);
  if (first_unseen == indices.begin()) return false;
  const ReleaseLog::Release& latest = log.releases[*std::prev(first_unseen)];

  const u32 threads = lane.cluster->launch->block_threads;
  for (u32 i = latest.fence_count; i-- > 0;) {
    const Fence& fence = latest.fence_log->fences[i];
    if (fence.time <= epoch.time) break;
    const u32 fence_block = fence.thread / threads;
    const bool is_in_scope = fence.is_device_scope ||
                             (epoch.cluster == lane.cluster->id && fence_block == lane.block->rank);
    if (!is_in_scope || fence_block != epoch.thread / threads) continue;
    const bool is_same_warp = fence.thread % threads / 32 == epoch.thread % threads / 32;
    if (fence.thread == epoch.thread || epoch.time < fence.block_sync_time ||
        (is_same_warp && epoch.time < fence.warp_sync_time))
      return true;
  }
  return false;
}

bool node_covers(const Lane& lane, const VectorClock& node, Epoch epoch) {
  if (epoch.order != async_order)
    return node.release_log ? acquire_covers(lane, node, epoch) : barrier_covers(node, epoch);
  const AsyncOp& op = lane.cluster->async_op(epoch.time);
  if (op.mbarrier)
    return node.cluster == epoch.cluster && node.mbarrier == op.mbarrier &&
           node.completed_phases > op.phase;
  for (const Epoch wait : op.waits)
    if (wait.cluster && node_covers(lane, node, wait)) return true;
  return false;
}

// Searches the whole graph behind the lane's clock, breadth first.
bool graph_covers(Lane& lane, Epoch epoch) {
  const std::lock_guard guard(lane.cluster->launch->mutex);
  std::vector<const VectorClock*> queue{lane.clock};
  std::unordered_set<const VectorClock*> seen;
  const auto enqueue = [&](const VectorClock* node) {
    if (node && seen.insert(node).second) queue.push_back(node);
  };

  // An acquire also covers whatever the threads that executed its fences were ordered after.
  std::unordered_map<const void*, u32> entries_seen;  // For each ReleaseLog and FenceLog.
  const auto enqueue_fence_clocks = [&](const VectorClock& node) {
    for (u32& r = entries_seen[node.release_log]; r < node.release_count; ++r) {
      const ReleaseLog::Release& release = node.release_log->releases[r];
      const FenceLog& log = *release.fence_log;
      for (u32& f = entries_seen[&log]; f < release.fence_count; ++f) {
        const Fence& fence = log.fences[f];
        if (fence.is_device_scope || log.cluster == lane.cluster->id) enqueue(fence.clock);
      }
    }
  };

  // There may be very many fences, so an acquire is expanded only when no other node is left.
  size_t checked = 0;
  for (size_t expanded = 0; expanded < queue.size(); ++expanded) {
    while (checked < queue.size()) {
      const VectorClock& node = *queue[checked++];
      if (node_covers(lane, node, epoch)) return true;
      enqueue(node.parents[0]);
      enqueue(node.parents[1]);
    }
    if (queue[expanded]->release_log) enqueue_fence_clocks(*queue[expanded]);
  }
  return false;
}

bool search_for_order(Lane& lane, Epoch epoch) {
  if (epoch.order == async_order) {
    for (const Epoch wait : lane.cluster->async_op(epoch.time).waits)
      if (trivially_happens_before(wait, lane)) return true;
  }
  if (!lane.clock) return false;
  // The answer is usually in one of the newest barriers, and reading those needs no lock.
  for (const VectorClock* node : {lane.clock, lane.clock->parents[0], lane.cluster_barrier_clock})
    if (node && !node->release_log && node_covers(lane, *node, epoch)) return true;
  return graph_covers(lane, epoch);
}

}  // namespace

bool clock_covers(Lane& lane, Epoch epoch) {
  const u64 bits = bit_cast<u64>(epoch);
  if (bits == lane.proved_epochs[0] || bits == lane.proved_epochs[1]) return true;
  if (epoch.time == in_flight || !search_for_order(lane, epoch)) return false;
  lane.proved_epochs[1] = lane.proved_epochs[0];
  lane.proved_epochs[0] = bits;
  return true;
}

u32 tick(Lane& lane) {
  if (++lane.cluster->time == in_flight)
    abort_launch(*lane.cluster->launch, LaunchStatus::too_large, lane.site,
                 "one block synchronises over 16 million times");
  return lane.cluster->time;
}

const VectorClock* join(Cluster& cluster, const VectorClock* a, const VectorClock* b) {
  if (!b || a == b) return a;
  if (!a) return b;
  if (a->parents[0] == b || a->parents[1] == b) return a;
  if (b->parents[0] == a) return b;
  VectorClock& clock = new_clock(cluster, a);
  clock.parents[1] = b;
  return &clock;
}

const VectorClock* after_barrier(Cluster& cluster, const VectorClock* parent, u32 first_thread,
                                 std::vector<u32> times) {
  return &new_barrier_clock(cluster, parent, first_thread, std::move(times));
}

const VectorClock* after_mbarrier_phase(Cluster& cluster, const VectorClock* parent, u32 mbarrier,
                                        u32 completed_phases, std::vector<u32> times) {
  VectorClock& clock = new_barrier_clock(cluster, parent, 0, std::move(times));
  clock.mbarrier = mbarrier;
  clock.completed_phases = completed_phases;
  return &clock;
}

u32 start_async_op(Lane& lane, const AsyncOp& op) {
  tick(lane);  // This keeps the id below the time, so that it fits in an epoch too.
  lane.cluster->async_ops.push_back(op);
  return lane.cluster->async_ops.size();
}

void record_wait(Lane& lane, u32 async_op) {
  Epoch* unused = lane.cluster->async_op(async_op).waits;
  while (unused->cluster) ++unused;
  *unused = {lane.cluster->id, lane.index, weak, /*is_write=*/false, tick(lane)};
}

void kb_fence(Thread& thread, u32 order) {
  Lane& lane = lane_of(thread);
  const std::lock_guard guard(lane.cluster->launch->mutex);
  lane.fence_time = tick(lane);
  const bool is_device_scope = !(order & block_scope);
  lane.cluster->fence_log->fences.push_back({lane.index, lane.fence_time, lane.warp->sync_time,
                                             lane.block->sync_time, is_device_scope, lane.clock});
}

void release(Lane& lane, u64 location) {
  const FenceLog& fence_log = *lane.cluster->fence_log;
  if (fence_log.fences.empty()) return;
  const u32 fence_count = fence_log.fences.size();
  ReleaseLog& log = lane.cluster->launch->release_logs[location];
  std::vector<u32>& own = log.indices_by_cluster[fence_log.cluster];
  const bool is_published = !own.empty() && log.releases[own.back()].fence_count == fence_count;
  if (is_published) return;
  own.push_back(log.releases.size());
  log.releases.push_back({&fence_log, fence_count});
}

void acquire(Lane& lane, u64 location) {
  const auto& logs = lane.cluster->launch->release_logs;
  const auto found = logs.find(location);
  if (found == logs.end()) return;
  const ReleaseLog& log = found->second;
  const u32 count = log.releases.size();
  const bool is_acquired =
      lane.clock && lane.clock->release_log == &log && lane.clock->release_count == count;
  if (is_acquired) return;
  VectorClock& clock = new_clock(*lane.cluster, lane.clock);
  clock.release_log = &log;
  clock.release_count = count;
  lane.clock = &clock;
}
