// The 16 named barriers of a block, and the barrier of a cluster.
#include <algorithm>

#include "machine.hpp"

namespace {

// The block's barrier will order what the lane did before `time`.
void record_arrival(Barrier& barrier, Lane& lane, u32 time) {
  barrier.arrival_times.resize(lane.block->threads);
  barrier.arrival_times[&lane - lane.block->lanes] = time;
  if (!merge_fence(lane, barrier.fences))
    barrier.clock = join(*lane.cluster, barrier.clock, lane.clock);
}

void start_next_phase(Barrier& barrier) {
  wake_all(barrier.waiters);
  barrier.arrivals = 0;
  barrier.votes = 0;
  barrier.clock = nullptr;
  barrier.fences = nullptr;
}

// An .aligned barrier needs all lanes of a warp to execute the same instruction.
void check_warp_is_converged(const Barrier& barrier, Lane& lane, u32 site) {
  if (barrier.waiters.empty()) return;
  const Lane& previous = *barrier.waiters.back();
  if (previous.warp != lane.warp || previous.site == site) return;
  report(lane, Finding::barrier, site,
         format_text("waits at a barrier that not all threads reach: %s of the same warp waits at "
                     "another one",
                     describe_thread(previous).c_str()),
         previous.site);
}

void complete_block_barrier(Barrier& barrier, Lane& last, u32 site) {
  Block& block = *last.block;
  Launch& launch = *last.cluster->launch;
  const u32 now = tick(last);
  const VectorClock* clock = join(*last.cluster, barrier.clock, barrier.fences);
  if (barrier.waiters.size() ==
      (barrier.is_for_whole_block ? block.live_threads : launch.block_threads))
    block.sync_time = now;
  else
    clock = after_barrier(*last.cluster, clock, block.lanes->index, barrier.arrival_times);
  std::fill(barrier.arrival_times.begin(), barrier.arrival_times.end(), 0);
  for (Lane* waiter : barrier.waiters) {
    waiter->clock = clock;
    waiter->barrier_votes = barrier.votes;
    waiter->barrier_waiters = barrier.waiters.size();
    if (launch.site_counts && waiter->laneid == 0) flush_counts(launch, *waiter->warp);
  }
  if (launch.site_counts) ++launch.site_counts[site].barriers;
  start_next_phase(barrier);
}

// A GPU completes a barrier of the whole block without the threads that have exited. One with a
// thread count still counts whole warps, so it does without exited lanes of the warps that arrive.
bool release_if_abandoned(Barrier& barrier, Block& block) {
  if (barrier.waiters.empty()) return false;
  Lane& waiter = *barrier.waiters.front();
  Cluster& cluster = *waiter.cluster;
  const Lane* exited = nullptr;
  const VectorClock* clock = barrier.clock;
  u32 arrivals = 0;
  for (u32 first = 0; first < cluster.launch->block_threads; first += 32) {
    const Warp& warp = *block.lanes[first].warp;
    const u32 lanes = warp.lane_count();
    bool has_arrived = warp.live_mask || barrier.is_for_whole_block;
    for (u32 i = 0; i < lanes; ++i)
      if (warp.lanes[i].state != LaneState::exited && !barrier.arrival_times[first + i])
        has_arrived = false;
    if (!has_arrived) continue;
    arrivals += 32;
    for (u32 i = 0; i < lanes; ++i) {
      if (warp.lanes[i].state != LaneState::exited) continue;
      if (!exited) exited = &warp.lanes[i];
      clock = join(cluster, clock, warp.lanes[i].clock);
    }
  }
  if (!exited || arrivals < barrier.expected) return false;
  warn(waiter, Finding::barrier, waiter.site,
       format_text("waits at a barrier that not all threads reach: %s has ended. CUDA leaves that "
                   "undefined, though a GPU does not wait for such a thread",
                   describe_thread(*exited).c_str()));
  barrier.clock = clock;
  complete_block_barrier(barrier, waiter, waiter.site);
  return true;
}

void try_complete_cluster_barrier(Cluster& cluster) {
  Barrier& barrier = cluster.barrier;
  if (!barrier.arrivals || barrier.arrivals < cluster.live_threads) return;
  cluster.barrier_clock =
      after_arrivals(cluster, barrier.clock, std::exchange(cluster.barrier_arrivals, {}));
  ++cluster.barrier_phase;
  start_next_phase(barrier);
}

}  // namespace

u32 kb_barrier(Thread& thread, u32 site, u32 id, u32 count, bool waits, bool is_aligned, bool vote,
               u32* waiters) {
  Lane& lane = lane_of(thread);
  Block& block = *lane.block;
  const u32 block_threads = lane.cluster->launch->block_threads;
  if (id >= 16 || count % 32)
    fault(lane, site,
          format_text("uses barrier %u for %u threads, but a barrier's number must be 0 to 15, and "
                      "its thread count a multiple of 32",
                      id, count));
  Barrier& barrier = block.barriers[id];
  const u32 expected = count ? count : (block_threads + 31) / 32 * 32;
  if (barrier.arrivals && barrier.expected != expected)
    fault(lane, site,
          format_text("expects %u threads at barrier %u, but the threads that arrived earlier "
                      "expect %u",
                      expected, id, barrier.expected));
  if (is_aligned) check_warp_is_converged(barrier, lane, site);

  barrier.expected = expected;
  barrier.is_for_whole_block = !count;
  ++barrier.arrivals;
  // A warp counts as 32 threads even if it has fewer, so lane 0 arrives for the missing ones.
  if (lane.laneid == 0) barrier.arrivals += 32 - lane.warp->lane_count();
  if (vote) ++barrier.votes;
  // A lane that goes on must advance the time, or the barrier would order its later accesses too.
  const u32 time = waits ? lane.cluster->time + 1 : tick(lane);
  record_arrival(barrier, lane, time);
  lane.site = site;
  if (waits) barrier.waiters.push_back(&lane);
  if (barrier.arrivals >= expected) complete_block_barrier(barrier, lane, site);
  if (waits) suspend(lane, site, LaneState::at_barrier);
  *waiters = lane.barrier_waiters;
  return lane.barrier_votes;
}

bool release_abandoned_barriers(Cluster& cluster) {
  for (Block& block : cluster.blocks) {
    if (block.live_threads == cluster.launch->block_threads) continue;
    for (Barrier& barrier : block.barriers)
      if (release_if_abandoned(barrier, block)) return true;
  }
  return false;
}

void kb_cluster_arrive(Thread& thread, u32 site, bool is_relaxed) {
  Lane& lane = lane_of(thread);
  Cluster& cluster = *lane.cluster;
  if (lane.has_cluster_arrival)
    fault(lane, site, "arrives at the cluster's barrier twice without waiting");
  lane.has_cluster_arrival = true;
  lane.cluster_phase = cluster.barrier_phase;
  add_arrival(cluster.barrier_arrivals, lane, is_relaxed);
  cluster.barrier.clock = join(cluster, cluster.barrier.clock, lane.clock);
  ++cluster.barrier.arrivals;
  if (cluster.barrier.arrivals == cluster.live_threads && cluster.launch->site_counts)
    ++cluster.launch->site_counts[site].barriers;
  try_complete_cluster_barrier(cluster);
}

void kb_cluster_wait(Thread& thread, u32 site) {
  Lane& lane = lane_of(thread);
  Cluster& cluster = *lane.cluster;
  if (!lane.has_cluster_arrival)
    fault(lane, site, "waits at the cluster's barrier without having arrived");
  const VectorClock* clock_before_wait = lane.clock;
  if (lane.cluster_phase == cluster.barrier_phase) {
    cluster.barrier.waiters.push_back(&lane);
    suspend(lane, site, LaneState::at_cluster_barrier);
  }
  lane.has_cluster_arrival = false;
  lane.cluster_barrier_clock = cluster.barrier_clock;
  lane.clock = join(cluster, cluster.barrier_clock, clock_before_wait);
}

// The barrier counts live threads, so a lane that exits takes its arrival back.
void leave_cluster_barrier(Lane& lane) {
  Cluster& cluster = *lane.cluster;
  if (lane.has_cluster_arrival && lane.cluster_phase == cluster.barrier_phase)
    --cluster.barrier.arrivals;
  try_complete_cluster_barrier(cluster);
}
