// Runs a launch's clusters on one host thread. A cluster's lanes take turns as fibers.
#include <algorithm>
#include <numeric>
#include <thread>

#include "machine.hpp"

namespace {

constexpr s32 branches_per_turn = 4096;
constexpr u32 max_shuffled_clusters = 16;  // So many may be in memory at once.
thread_local HostThread* this_host;

// `share` is the part of the grid that has run. Going by that, a launch that is well over its
// budget stops without spending it.
void check_instruction_budget(Launch& launch, const HostThread& host, double share = 1) {
  const u64 budget = launch.instruction_budget;
  if (!budget) return;
  u64 instructions = 0;
  for (u32 i = 0; i < launch.basic_block_count; ++i)
    instructions += host.basic_block_hits[i] * launch.basic_block_sizes[i];
  if (instructions > budget || (instructions > budget / 64 && instructions / share > 1.25 * budget))
    abort_launch(launch, LaunchStatus::over_budget, no_site, "");
}

// Returns 0 to count - 1, in an order that depends on the launch's seed and on `salt`.
std::vector<u32> shuffled(const Launch& launch, u32 count, u64 salt) {
  std::vector<u32> order(count);
  std::iota(order.begin(), order.end(), 0);
  // The standard library's shuffles differ between its implementations.
  u64 state = launch.order_seed ^ (salt * 0xd1342543de82ef95);
  for (u32 i = count; launch.order_seed && i > 1; --i)
    std::swap(order[i - 1], order[next_random(state) % i]);
  return order;
}

// Returns the cluster that starts nth. A GPU starts them roughly in order, and a block may wait for
// an earlier one, so they are shuffled only within groups that the GPU can hold at once.
u32 nth_cluster(const Launch& launch, u32 n) {
  if (!launch.order_seed) return n;
  const u32 group = std::min(launch.max_resident_clusters, max_shuffled_clusters);
  const u32 first = n / group * group;
  return first +
         shuffled(launch, std::min(group, launch.cluster_count - first), ~u64(first))[n - first];
}

void order_warps(Cluster& cluster) {
  if (!cluster.launch->order_seed && !cluster.start_order.empty()) return;
  cluster.start_order.clear();
  u32 turn = 0;
  for (const u32 index : shuffled(*cluster.launch, cluster.warps.size(), cluster.id)) {
    Warp& warp = cluster.warps[index];
    warp.turn = turn++;
    for (u32 i = 0; i < warp.lane_count(); ++i) cluster.start_order.push_back(warp.lanes + i);
  }
}

// Allocates a cluster, and sets what is the same in every cluster of the launch.
std::unique_ptr<Cluster> make_cluster(Launch& launch, HostThread& host) {
  const u32 threads = launch.block_threads;
  const u32 warps = (threads + 31) / 32;
  const u32* ntid = launch.block;
  auto cluster = std::make_unique<Cluster>();
  cluster->launch = &launch;
  cluster->host = &host;
  cluster->blocks.resize(launch.cluster_blocks);
  cluster->warps.resize(launch.cluster_blocks * warps);
  cluster->lanes.resize(launch.cluster_blocks * threads);
  for (u32 rank = 0; rank < launch.cluster_blocks; ++rank) {
    Block& block = cluster->blocks[rank];
    block.rank = rank;
    block.first_thread = rank * threads;
    block.threads = threads;
    block.lanes = &cluster->lanes[rank * threads];
    block.shared.resize(launch.is_shared_allocated.size());
    const u64 granules = (block.shared.size() >> launch.shared_granule_shift) + 1;
    block.shadow = std::make_unique<ShadowCell[]>(granules);
    for (u32 n = 0; n < threads; ++n) {
      Lane& lane = block.lanes[n];
      Warp& warp = cluster->warps[rank * warps + n / 32];
      lane.tid[0] = n % ntid[0];
      lane.tid[1] = n / ntid[0] % ntid[1];
      lane.tid[2] = n / ntid[0] / ntid[1];
      lane.laneid = n % 32;
      lane.shared_window = rank << window_shift;
      lane.basic_block_hits = host.basic_block_hits.data();
      lane.branch_ways = host.branch_ways.data();
      lane.params = launch.params;
      lane.geometry = block.geometry;
      lane.cluster = cluster.get();
      lane.block = &block;
      lane.warp = &warp;
      lane.index = rank * threads + n;
      if (lane.laneid == 0) warp.lanes = &lane;
      warp.lane_mask |= 1u << lane.laneid;
    }
  }
  return cluster;
}

// Prepares a new or finished Cluster to run as number `index` of the grid.
void begin_cluster(Cluster& cluster, u32 index) {
  cluster.id = index + 1;
  cluster.random_state = cluster.launch->order_seed ^ u64(index) << 32;
  cluster.time = 1;
  cluster.started_threads = 0;
  cluster.live_threads = cluster.lanes.size();
  cluster.barrier = {};
  cluster.barrier_arrivals = {};
  if (!cluster.clock_store) cluster.clock_store = std::make_unique<ClockStore>();
  cluster.grid_waits.clear();
  order_warps(cluster);
  cluster.mbarriers.clear();
  cluster.last_mbarrier_id = 0;
  cluster.timeouts = 0;
  cluster.async_ops.clear();
  for (Warp& warp : cluster.warps) {
    warp.live_mask = warp.lane_mask;
    warp.sync_time = 0;
    warp.wgmma.issued = 0;
    warp.wgmma.committed_groups = 0;
    warp.wgmma.awaited_groups = 0;
    warp.wgmma.async_ops.clear();
    warp.wgmma.b_operands.clear();
  }
  for (Block& block : cluster.blocks) {
    compute_geometry(*cluster.launch, index, block.rank, block.geometry);
    block.live_threads = cluster.launch->block_threads;
    block.sync_time = 0;
    block.device_fence_time = 0;
    block.matrix_origins[0] = block.matrix_origins[1] = 0;
    for (Barrier& barrier : block.barriers)
      if (barrier.arrivals) barrier = {};
  }
}

void end_cluster(Cluster& cluster) {
  Launch& launch = *cluster.launch;
  if (!cluster.clock_store->is_published) {
    cluster.clock_store->clocks.clear();
    cluster.clock_store->proxy_fences.clear();
    cluster.clock_store->last_used_fence = {};
  } else {
    const std::lock_guard guard(launch.mutex);
    launch.retired_clock_stores.push_back(std::move(cluster.clock_store));
  }
  launch.last_progress = now_in_seconds();
  --launch.resident_clusters;
  const double share = std::min(1.0, double(launch.next_cluster) / launch.cluster_count);
  check_instruction_budget(launch, *cluster.host, share);
}

// A block's shared memory must exist for as long as other blocks of its cluster use it.
void check_remote_access_at_exit(Lane& lane) {
  Block& block = *lane.block;
  if (happens_before(block.remote_access, lane, any_fence)) {
    block.remote_access = {};
  } else if (!block.live_threads) {
    fault(lane.cluster->lanes[block.remote_access.thread], block.remote_access_site,
          format_text("uses the shared memory of block %u of its cluster, and no barrier keeps "
                      "that block from ending first",
                      block.rank));
  }
}

void run_lane(Lane& lane, Fiber* fiber) {
  Cluster& cluster = *lane.cluster;
  lane.fiber = fiber;
  lane.branches_left = branches_per_turn;
  lane.state = LaneState::running;
  lane.clock = nullptr;
  lane.cluster_barrier_clock = nullptr;
  lane.has_cluster_arrival = false;
  lane.fence_times = {};
  lane.may_overlap = cluster.launch->overlaps_caller || !cluster.launch->launches_ahead.empty();
  lane.recent_polls[0] = lane.recent_polls[1] = 0;
  lane.proved_epochs = {};

  cluster.launch->kernel(lane);

  Block& block = *lane.block;
  Warp& warp = *lane.warp;
  if (!lane.copies.empty() || !lane.bulk_stores.empty()) check_copies_at_exit(lane);
  lane.state = LaneState::exited;
  warp.live_mask &= ~(1u << lane.laneid);
  --cluster.live_threads;
  --block.live_threads;
  if (block.remote_access.cluster) check_remote_access_at_exit(lane);
  if (!warp.live_mask && cluster.launch->site_counts) flush_counts(*cluster.launch, warp);
  if (warp.waiting_mask) leave_warp_syncs(lane);
  if (cluster.barrier.arrivals) leave_cluster_barrier(lane);
}

// A block's lanes are too large for the host's L1 cache, so each would miss it as it starts.
void prefetch(const Lane& lane) {
  const char* bytes = reinterpret_cast<const char*>(&lane);
  for (size_t at = 0; at < offsetof(Lane, carry); at += 64) __builtin_prefetch(bytes + at, 1);
}

// A fiber starts here. When its lane ends, it runs the next lane itself, which saves two switches.
void fiber_main() {
  HostThread& host = *this_host;
  Lane* lane = host.current_lane;
  Fiber* fiber = lane->fiber;
  Cluster& cluster = *lane->cluster;
  try {
    run_lane(*lane, fiber);
    const u32 lanes = cluster.lanes.size();
    while (cluster.woken.empty() && cluster.started_threads < lanes) {
      Lane& next = *cluster.start_order[cluster.started_threads++];
      if (cluster.started_threads < lanes) prefetch(*cluster.start_order[cluster.started_threads]);
      run_lane(next, fiber);
    }
  } catch (const std::bad_alloc&) {
    note_out_of_memory(*cluster.launch);
  } catch (const LaunchAborted&) {
    // No exception can leave a fiber. The scheduler sees `is_aborted`, and throws it again.
  }
  host.fibers.give_back(fiber);
  fiber->context.switch_to(host.scheduler);
}

// Returns a lane that has been woken, or else one that has not started, or else null.
Lane* take_ready_lane(Cluster& cluster) {
  if (!cluster.woken.empty()) {
    Lane* lane = cluster.woken.back();
    cluster.woken.pop_back();
    if (!cluster.woken.empty()) cluster.woken.back()->fiber->context.prefetch();
    return lane;
  }
  if (cluster.started_threads == cluster.lanes.size()) return nullptr;
  Lane* lane = cluster.start_order[cluster.started_threads++];
  lane->fiber = cluster.host->fibers.take(fiber_main);
  return lane;
}

// Runs the cluster's lanes. Returns true when all have exited, or false when those that are left
// only poll, and so seem to wait for another cluster.
bool resume_cluster(Cluster& cluster) {
  HostThread& host = *cluster.host;
  cluster.polls = 0;
  while (cluster.live_threads) {
    Lane* lane = take_ready_lane(cluster);
    if (!lane) {
      if (cluster.yielded.empty()) {
        if (!release_abandoned_barriers(cluster) && !time_out_waits(cluster))
          report_deadlock(cluster);
        continue;
      }
      if (cluster.polls > 4 * cluster.yielded.size()) {
        if (!release_abandoned_barriers(cluster)) return false;
        cluster.polls = 0;
        continue;
      }
      lane = cluster.yielded.front();
      cluster.yielded.pop_front();
    }
    host.current_lane = lane;
    host.scheduler.switch_to(lane->fiber->context);
    if (cluster.launch->is_aborted.load(std::memory_order_relaxed)) throw LaunchAborted();
  }
  return true;
}

// Claims the grid's next cluster for this host thread, if one is left.
bool claim_cluster(Launch& launch, u32* index) {
  if (launch.next_cluster >= launch.cluster_count) return false;
  *index = launch.next_cluster++;
  return *index < launch.cluster_count;  // Another thread may have claimed the last one meanwhile.
}

// A host thread normally runs one cluster to its end. When the clusters of all host threads are
// stalled, it starts one more, up to as many as the target GPU holds at once. That lets a grid-wide
// barrier complete.
void run_clusters(Launch& launch, HostThread& host) {
  std::deque<std::unique_ptr<Cluster>> active;
  std::unique_ptr<Cluster> finished;  // Kept so that the next cluster can reuse its memory.
  bool is_busy = false;
  size_t stalls = 0;
  while (true) {
    const bool are_all_stalled = stalls >= active.size();
    if (are_all_stalled) {
      if (is_busy) --launch.busy_hosts;
      is_busy = false;
      stalls = 0;
      const bool may_start =
          active.empty() ||
          (!launch.busy_hosts && launch.resident_clusters < launch.max_resident_clusters);
      u32 index;
      if (may_start && claim_cluster(launch, &index)) {
        is_busy = true;
        ++launch.busy_hosts;
        ++launch.resident_clusters;
        active.push_front(finished ? std::move(finished) : make_cluster(launch, host));
        begin_cluster(*active.front(), nth_cluster(launch, index));
      } else if (active.empty()) {
        return;
      } else {
        std::this_thread::yield();
      }
    }

    auto cluster = std::move(active.front());
    active.pop_front();
    try {
      if (resume_cluster(*cluster)) {
        end_cluster(*cluster);
        finished = std::move(cluster);
        stalls = 0;
      } else if (launch.only_cluster) {
        return;  // It waits for a cluster that will not run.
      } else {
        active.push_back(std::move(cluster));
        ++stalls;
      }
    } catch (const LaunchAborted&) {
      // Other host threads may still be searching these clusters' clocks.
      const std::lock_guard guard(launch.mutex);
      active.push_back(std::move(cluster));
      for (auto& each : active) launch.retired_clock_stores.push_back(std::move(each->clock_store));
      return;
    }
  }
}

}  // namespace

void run_host_thread(Launch& launch, HostThread& host) {
  this_host = &host;
  host.fibers.reclaim_all();
  host.basic_block_hits.assign(launch.basic_block_count, 0);
  host.branch_ways.assign(launch.branch_way_count, 0);
  host.clock_register = 0;
  try {
    run_clusters(launch, host);
  } catch (const std::bad_alloc&) {
    note_out_of_memory(launch);
  }
  const std::lock_guard guard(launch.mutex);
  for (u32 i = 0; i < launch.basic_block_count; ++i)
    launch.basic_block_hits[i] += host.basic_block_hits[i];
  for (u32 i = 0; i < launch.branch_way_count; ++i) launch.branch_ways[i] |= host.branch_ways[i];
}

void compute_geometry(const Launch& launch, u64 cluster_index, u32 rank, u32 (*geometry)[3]) {
  if (launch.only_cluster) cluster_index = launch.only_cluster - 1;
  for (int axis = 0; axis < 3; ++axis) {
    const auto set = [&](Special which, u32 value) { geometry[u32(which)][axis] = value; };
    const u32 cluster_size = launch.cluster[axis];
    const u32 clusters = launch.grid[axis] / cluster_size;
    set(Special::ntid, launch.block[axis]);
    set(Special::nctaid, launch.grid[axis]);
    set(Special::cluster_nctaid, cluster_size);
    set(Special::nclusterid, clusters);
    set(Special::cluster_ctaid, rank % cluster_size);
    set(Special::clusterid, cluster_index % clusters);
    set(Special::ctaid, cluster_index % clusters * cluster_size + rank % cluster_size);
    rank /= cluster_size;
    cluster_index /= clusters;
  }
}

void wake(Lane& lane) { lane.cluster->woken.push_back(&lane); }

void wake_all(std::vector<Lane*>& lanes) {
  // The last to be woken runs first. Resuming in ascending order keeps a warp's lanes together.
  std::sort(lanes.begin(), lanes.end(), [](const Lane* a, const Lane* b) {
    return a->warp == b->warp ? a > b : a->warp->turn > b->warp->turn;
  });
  for (Lane* lane : lanes) wake(*lane);
  lanes.clear();
}

void suspend(Lane& lane, u32 site, LaneState state) {
  lane.site = site;
  lane.state = state;
  // Going straight to the next lane saves a switch. That lane has usually stopped at the same
  // instruction, so the host also predicts where its calls return to.
  Cluster& cluster = *lane.cluster;
  HostThread& host = *cluster.host;
  const bool is_aborted = cluster.launch->is_aborted.load(std::memory_order_relaxed);
  Lane* next = is_aborted ? nullptr : take_ready_lane(cluster);
  host.current_lane = next;
  // The last lane to arrive at a barrier has woken itself too.
  if (next != &lane) lane.fiber->context.switch_to(next ? next->fiber->context : host.scheduler);
  lane.state = LaneState::running;
}

void yield(Lane& lane, u32 site, bool is_polling) {
  Cluster& cluster = *lane.cluster;
  Launch& launch = *cluster.launch;
  if (now_in_seconds() - launch.last_progress > launch.time_limit)
    abort_launch(launch, LaunchStatus::time_limit, site, describe_thread(lane));
  if (is_polling)
    ++cluster.polls;
  else
    check_instruction_budget(launch, *cluster.host);
  cluster.yielded.push_back(&lane);
  lane.site = site;
  lane.branches_left = branches_per_turn;
  lane.fiber->context.switch_to(cluster.host->scheduler);
}

void kb_yield(Thread& thread, u32 site) { yield(lane_of(thread), site, /*is_polling=*/false); }

u64 kb_special(Thread& thread, Special which) {
  const Lane& lane = lane_of(thread);
  const Launch& launch = *lane.cluster->launch;
  switch (which) {
    case Special::cluster_ctarank:
      return lane.block->rank;
    case Special::cluster_nctarank:
      return launch.cluster_blocks;
    case Special::is_explicit_cluster:
      return launch.cluster_blocks > 1;
    case Special::warpid:
      return (&lane - lane.block->lanes) / 32;
    case Special::nwarpid:
      return 64;
    case Special::smid:
      return ((lane.cluster->id - 1) * launch.cluster_blocks + lane.block->rank) % launch.sms;
    case Special::nsmid:
      return launch.sms;
    case Special::dynamic_smem_size:
      return launch.dynamic_shared_bytes;
    case Special::workspace:
      return launch.workspace;
    default:  // A kernel can count on a clock to advance, but not on its rate.
      return lane.cluster->host->clock_register += 16;
  }
}
