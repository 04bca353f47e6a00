// The happens-before relation. happens_before.hpp describes its data.
//
// When a whole block or a whole warp synchronises, it only records the time, which
// trivially_happens_before compares. All other ordering is in the graph of vector clocks:
// - Any other barrier adds a node with the time at which each of its threads arrived.
// - An mbarrier's phase does so too, and also covers the AsyncOps that complete with it.
// - A fence adds a node with all that its thread is ordered after.
// - A strong write publishes its thread's clock in the ReleaseLog of its address.
// - A strong read adds an observation of that log.
//
// This file builds the graph, and clock_search.cpp answers questions about it.
#include <algorithm>

#include "machine.hpp"

namespace {

VectorClock& new_clock(Cluster& cluster, VectorClock::Kind kind, const VectorClock* parent) {
  VectorClock& clock = cluster.clock_store->clocks.emplace_back();
  clock.kind = kind;
  clock.parents[0] = parent;
  clock.can_release = parent && parent->can_release;
  clock.cluster = cluster.id;
  clock.time = cluster.time;
  clock.earlier_releases = cluster.launch->release_count.load(std::memory_order_relaxed);
  return clock;
}

VectorClock& new_barrier_clock(Cluster& cluster, const VectorClock* parent, u32 first_thread,
                               std::vector<u32> times) {
  VectorClock& clock = new_clock(cluster, VectorClock::barrier, parent);
  clock.thread = first_thread;
  clock.times = std::move(times);
  return clock;
}

const VectorClock* new_fence_clock(Lane& lane, u32 order, Reach reach = Reach::all_memory) {
  tick(lane);
  VectorClock& clock = new_clock(*lane.cluster, VectorClock::fence, lane.clock);
  if (order & acquires) clock.acquire_scope = scope_of(order);
  if (order & releases) clock.release_scope = scope_of(order);
  clock.can_release |= bool(order & releases);
  clock.is_sequential = order & sequential;
  clock.reach = reach;
  clock.thread = lane.index;
  clock.warp_sync_time = lane.warp->sync_time;
  clock.block_sync_time = lane.block->sync_time;
  return &clock;
}

// Returns a key for the memory that an access synchronises on. Every cluster uses the same shared
// addresses, so their keys also hold the cluster's id, and a bit that no shared address has.
u64 sync_location(const Access& access) {
  if (access.region() != shared_region) return access.address;
  const u64 cluster = access.lane.cluster->id;
  return access.address | (cluster << (region_shift + 1)) | (1ull << (region_shift - 1));
}

ReleaseLog* find_release_log(const Access& access) {
  auto& logs = access.lane.cluster->launch->release_logs;
  if (logs.empty()) return nullptr;
  const auto found = logs.find(sync_location(access));
  return found == logs.end() ? nullptr : &found->second;
}

}  // namespace

u32 tick(Lane& lane) {
  if (++lane.cluster->time == in_flight)
    abort_launch(*lane.cluster->launch, LaunchStatus::too_large, lane.site,
                 "one block synchronises over 8 million times");
  return lane.cluster->time;
}

const VectorClock* join(Cluster& cluster, const VectorClock* a, const VectorClock* b) {
  if (!b || a == b) return a;
  if (!a) return b;
  if (a->parents[0] == b || a->parents[1] == b) return a;
  if (b->parents[0] == a) return b;
  VectorClock& clock = new_clock(cluster, VectorClock::join, a);
  clock.can_release |= b->can_release;
  clock.parents[1] = b;
  return &clock;
}

const VectorClock* after_barrier(Cluster& cluster, const VectorClock* parent, u32 first_thread,
                                 std::vector<u32> times) {
  return &new_barrier_clock(cluster, parent, first_thread, std::move(times));
}

void add_arrival(Arrivals& arrivals, Lane& lane, bool is_relaxed) {
  const TimeByReach released = is_relaxed ? lane.fence_times : TimeByReach{tick(lane)};
  const Warp& warp = *lane.warp;
  const Block& block = *lane.block;
  u32 wider_time = 0;
  for (int reach = 0; reach < reach_count; ++reach) {
    const u32 now = released[reach];
    if (now <= wider_time) continue;
    wider_time = now;
    std::vector<u32>& times = arrivals[reach];
    times.resize(lane.cluster->lanes.size());
    const auto raise_times = [&](const Lane* first, u32 count, u32 time) {
      for (u32 i = first->index; i < first->index + count; ++i) times[i] = std::max(times[i], time);
    };
    raise_times(&lane, 1, now);
    raise_times(warp.lanes, warp.lane_count(), std::min(now, warp.sync_time));
    raise_times(block.lanes, block.threads, std::min(now, block.sync_time));
  }
}

const VectorClock* after_arrivals(Cluster& cluster, const VectorClock* parent, Arrivals arrivals,
                                  u32 mbarrier, u32 completed_phases) {
  for (int reach = reach_count - 1; reach > 0; --reach) {
    if (arrivals[reach].empty()) continue;
    VectorClock& restricted = new_barrier_clock(cluster, parent, 0, std::move(arrivals[reach]));
    restricted.reach = Reach(reach);
    parent = &restricted;
  }
  VectorClock& clock = new_barrier_clock(cluster, parent, 0, std::move(arrivals[0]));
  clock.mbarrier = mbarrier;
  clock.completed_phases = completed_phases;
  return &clock;
}

bool merge_fence(Lane& lane, VectorClock*& merged) {
  const VectorClock* fence = lane.clock;
  if (!fence || fence->kind != VectorClock::fence || !fence->times.empty() ||
      fence->thread != lane.index)
    return false;
  const auto form = [](const VectorClock& each) {
    return std::tuple(each.parents[0], each.acquire_scope, each.release_scope, each.reach,
                      each.is_sequential);
  };
  if (!merged) {
    merged = &lane.cluster->clock_store->clocks.emplace_back(*fence);
    merged->thread = lane.block->lanes->index;
    merged->times.resize(lane.cluster->launch->block_threads);
  } else if (form(*merged) != form(*fence)) {
    return false;
  }
  merged->time = std::max(merged->time, fence->time);
  merged->earlier_releases = std::max(merged->earlier_releases, fence->earlier_releases);
  merged->block_sync_time = std::max(merged->block_sync_time, fence->block_sync_time);
  u32* times = &merged->times[lane.warp->lanes->index - merged->thread];
  for (u32 i = 0; i < lane.warp->lane_count(); ++i)
    times[i] = std::max(times[i], i == lane.laneid ? fence->time : fence->warp_sync_time);
  return true;
}

u32 start_async_op(Lane& lane, const AsyncOp& op) {
  tick(lane);  // This keeps the id below the time, so that it fits in an epoch too.
  lane.cluster->async_ops.push_back(op);
  return lane.cluster->async_ops.size();
}

void record_wait(Lane& lane, u32 async_op) {
  Epoch* unused = lane.cluster->async_op(async_op).waits;
  while (unused->cluster) ++unused;
  *unused = weak_epoch(lane, tick(lane));
}

const VectorClock* snapshot_clock(Lane& lane) { return new_fence_clock(lane, weak); }

void kb_fence(Thread& thread, u32 order, Reach reach) {
  Lane& lane = lane_of(thread);
  lane.clock = new_fence_clock(lane, order, reach);
  if (order & releases) lane.fence_times[int(reach)] = lane.clock->time;
  if (lane.clock->acquire_scope == Scope::device) lane.block->device_fence_time = lane.clock->time;
}

void publish(const Access& write) {
  Lane& lane = write.lane;
  Cluster& cluster = *lane.cluster;
  Launch& launch = *cluster.launch;
  ReleaseLog* log = find_release_log(write);
  if (log && write.kind == writes) {
    const Release& last = log->releases.back();
    if (last.cluster != cluster.id || last.thread != lane.index)
      log->sequence_start = log->releases.size();
  }
  // A release operation orders only through its own address, so its node is not the lane's.
  const VectorClock* clock =
      write.order & releases ? new_fence_clock(lane, write.order & ~acquires) : lane.clock;
  if (!clock || !clock->can_release) return;

  if (!log) log = &launch.release_logs[sync_location(write)];
  std::vector<u32>& own = log->indices_by_cluster[cluster.id];
  if (!own.empty() && own.back() >= log->sequence_start && log->releases[own.back()].clock == clock)
    return;
  const u64 number = launch.release_count++;
  own.push_back(log->releases.size());
  log->releases.push_back({clock, cluster.id, lane.index, number});
  launch.release_times[cluster.id].push_back({cluster.time, number});
  cluster.clock_store->is_published = true;
  launch.published_clock_stores[cluster.id] = cluster.clock_store.get();
}

void observe(const Access& read, Epoch write) {
  Lane& lane = read.lane;
  const ReleaseLog* log = find_release_log(read);
  if (log && log->sequence_start == log->releases.size()) log = nullptr;
  if (!log && !write.cluster) return;
  const u32 first = log ? log->sequence_start : 0;
  const u32 end = log ? log->releases.size() : 0;
  const Scope scope = read.order & acquires ? scope_of(read.order) : Scope::none;

  // A thread that polls keeps only its latest observation.
  const VectorClock* parent = lane.clock;
  if (parent && parent->kind == VectorClock::observation && parent->address == read.address &&
      parent->thread == lane.index && parent->acquire_scope == scope &&
      parent->first_release == first) {
    const bool is_same_write = bit_cast<u64>(parent->observed_write) == bit_cast<u64>(write);
    if (parent->end_release == end && is_same_write) return;
    parent = parent->parents[0];
  }
  tick(lane);
  VectorClock& clock = new_clock(*lane.cluster, VectorClock::observation, parent);
  clock.thread = lane.index;
  clock.acquire_scope = scope;
  clock.can_release |= log != nullptr;
  clock.address = read.address;
  clock.observed_write = write;
  clock.release_log = log;
  clock.first_release = first;
  clock.end_release = end;
  lane.clock = &clock;
}
