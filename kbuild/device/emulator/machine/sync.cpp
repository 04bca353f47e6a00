// Barriers of blocks and clusters, and meetings of a warp's lanes.
#include <algorithm>

#include "machine.hpp"

namespace {

template <class Visit>
void for_lanes(Warp& warp, u32 members, Visit visit) {
  for (; members; members &= members - 1) visit(warp.lanes[__builtin_ctz(members)]);
}

// Completes the meeting that `first` waits at, if all of its live members are there.
bool try_meeting(Lane& first, Lane* runner, bool orders_memory) {
  Warp& warp = *first.warp;
  Cluster& cluster = *first.cluster;
  const u32 members = first.mask & warp.live;
  if (members & ~warp.waiting) return false;
  bool agree = true;
  for_lanes(warp, members,
            [&](Lane& lane) { agree &= lane.mask == first.mask && lane.combine == first.combine; });
  if (!agree) return false;
  if (first.combine) first.combine(warp.records, members);
  if (members == warp.live || orders_memory) {
    const Knowledge* known = nullptr;
    for_lanes(warp, members, [&](Lane& lane) {
      if (lane.known != known) known = join(cluster, known, lane.known);
    });
    const u32 now = tick(first);
    if (members == warp.live) {
      warp.time = now;
      if (cluster.launch->tallies) settle_counts(*cluster.launch, warp);
    } else {
      std::vector<u32> times(32);
      for_lanes(warp, members, [&](Lane& lane) { times[lane.laneid] = now; });
      known = link_times(cluster, known, warp.lanes->number, std::move(times));
    }
    for_lanes(warp, members, [&](Lane& lane) { lane.known = known; });
  }
  warp.waiting &= ~members;
  for (int i = 31; i >= 0; --i)
    if (members >> i & 1 && &warp.lanes[i] != runner) wake(warp.lanes[i]);
  return true;
}

void note_arrival(Barrier& barrier, Lane& lane, u32 index, u32 threads, u32 time) {
  barrier.times.resize(threads);
  barrier.times[index] = time;
  barrier.known = join(*lane.cluster, barrier.known, lane.known);
}

void wake_waiters(Barrier& barrier) {
  // In the order of their numbers, so that the lanes of a warp stay together.
  std::sort(barrier.waiters.begin(), barrier.waiters.end(), std::greater<>());
  for (Lane* lane : barrier.waiters) wake(*lane);
  barrier.waiters.clear();
  barrier.arrivals = barrier.votes = 0;
  barrier.known = nullptr;
}

void complete_cluster_barrier(Cluster& cluster) {
  Barrier& barrier = cluster.barrier;
  if (!barrier.arrivals || barrier.arrivals < cluster.live) return;
  cluster.phase_known = link_times(cluster, barrier.known, 0, std::exchange(barrier.times, {}));
  ++cluster.phase;
  wake_waiters(barrier);
}

}  // namespace

void kb_meet(Thread& thread, u32 site, u32 mask, Meeting kind, Combine combine, void* record) {
  Lane& lane = lane_of(thread);
  Warp& warp = *lane.warp;
  if (!(mask >> lane.laneid & 1))
    fault(lane, site,
          text("is not in the mask 0x%08x of the warp instruction that it executes", mask));
  lane.mask = mask, lane.combine = combine, lane.site = site;
  warp.records[lane.laneid] = record;
  warp.waiting |= 1u << lane.laneid;
  if (kind == Meeting::whole_warp) lane.needs_whole_warp = true;
  if (kind == Meeting::whole_warp && warp.live != ~0u)
    fault(lane, site, "executes an instruction that needs all 32 lanes of its warp");
  if (!try_meeting(lane, &lane, kind == Meeting::sync)) wait(lane, site, Status::at_meeting);
  lane.needs_whole_warp = false;
}

// Lanes that have ended no longer hold a meeting or a cluster's barrier up.
void leave_meetings(Lane& lane) {
  Warp& warp = *lane.warp;
  for (u32 rest = warp.waiting; rest; rest = (rest & (rest - 1)) & warp.waiting) {
    Lane& waiter = warp.lanes[__builtin_ctz(rest)];
    if (waiter.needs_whole_warp)
      fault(waiter, waiter.site, "executes an instruction that needs all 32 lanes of its warp");
    try_meeting(waiter, nullptr, !waiter.combine);
  }
  Cluster& cluster = *lane.cluster;
  if (lane.has_arrived && lane.cluster_phase == cluster.phase) --cluster.barrier.arrivals;
  complete_cluster_barrier(cluster);
}

// The lanes that get here before the warp can go no further count as converged.
u32 kb_active_mask(Thread& thread, u32 site) {
  Lane& lane = lane_of(thread);
  lane.status = Status::converging;
  yield(lane, site, false);
  if (lane.status == Status::converging) {
    Warp& warp = *lane.warp;
    u32 together = 0;
    for_lanes(warp, warp.live, [&](Lane& other) {
      together |= u32(other.status == Status::converging && other.site == site) << other.laneid;
    });
    for_lanes(warp, together,
              [&](Lane& other) { other.status = Status::running, other.answer[0] = together; });
  }
  return lane.answer[0];
}

u32 kb_barrier(Thread& thread, u32 site, u32 id, u32 count, bool waits, bool aligned, bool vote,
               u32* arrivals) {
  Lane& lane = lane_of(thread);
  Block& block = *lane.block;
  Cluster& cluster = *lane.cluster;
  Launch& launch = *cluster.launch;
  if (id >= 16 || count % 32)
    fault(lane, site,
          text("uses barrier %u for %u threads; there are 16, and they count whole warps", id,
               count));
  Barrier& barrier = block.barriers[id];
  const u32 all = (launch.block_threads + 31) / 32 * 32, expected = count ? count : all;
  if (barrier.arrivals && barrier.expected != expected)
    fault(lane, site,
          text("expects %u threads at barrier %u, where others expect %u", expected, id,
               barrier.expected));
  if (const Lane* last = barrier.waiters.empty() ? nullptr : barrier.waiters.back();
      aligned && last && last->warp == lane.warp && last->site != site)
    fault(lane, site,
          "waits at a barrier that not all threads reach: " +
              describe_thread(launch, cluster.id, last->number) +
              " of the same warp waits at another",
          last->site);
  barrier.expected = expected;
  // A warp counts as 32, even the last one of a block whose size is not a multiple of that.
  barrier.arrivals += lane.laneid ? 1 : 33 - __builtin_popcount(lane.warp->all);
  barrier.votes += vote;
  note_arrival(barrier, lane, &lane - block.lanes, launch.block_threads,
               waits ? cluster.clock + 1 : tick(lane));
  lane.site = site;
  if (waits) barrier.waiters.push_back(&lane);
  if (barrier.arrivals >= expected) {
    const u32 now = tick(lane);
    const Knowledge* known = barrier.known;
    if (barrier.waiters.size() == launch.block_threads)
      block.time = now;
    else
      known = link_times(cluster, known, block.lanes->number, barrier.times);
    std::fill(barrier.times.begin(), barrier.times.end(), 0);
    for (Lane* waiter : barrier.waiters) {
      waiter->known = known, waiter->answer[0] = barrier.votes,
      waiter->answer[1] = barrier.waiters.size();
      if (launch.tallies && waiter->laneid == 0) settle_counts(launch, *waiter->warp);
    }
    if (launch.tallies) ++launch.tallies[site].barriers;
    wake_waiters(barrier);
  }
  if (waits) wait(lane, site, Status::at_barrier);
  *arrivals = lane.answer[1];
  return lane.answer[0];
}

void kb_cluster_arrive(Thread& thread, u32 site, bool relaxed) {
  Lane& lane = lane_of(thread);
  Cluster& cluster = *lane.cluster;
  if (lane.has_arrived) fault(lane, site, "arrives at the cluster's barrier twice without waiting");
  lane.has_arrived = true, lane.cluster_phase = cluster.phase;
  note_arrival(cluster.barrier, lane, lane.number, cluster.lanes.size(),
               relaxed ? lane.fence_time : tick(lane));
  if (++cluster.barrier.arrivals == cluster.live && cluster.launch->tallies)
    ++cluster.launch->tallies[site].barriers;
  complete_cluster_barrier(cluster);
}

void kb_cluster_wait(Thread& thread, u32 site) {
  Lane& lane = lane_of(thread);
  Cluster& cluster = *lane.cluster;
  if (!lane.has_arrived) fault(lane, site, "waits at the cluster's barrier without having arrived");
  const Knowledge* brought = lane.known;
  if (lane.cluster_phase == cluster.phase) {
    cluster.barrier.waiters.push_back(&lane);
    wait(lane, site, Status::at_cluster);
  }
  lane.has_arrived = false;
  lane.last_cluster_barrier = cluster.phase_known;
  lane.known = join(cluster, cluster.phase_known, brought);
}

void report_deadlock(Cluster& cluster) {
  Lane& stuck = *std::find_if(cluster.lanes.begin(), cluster.lanes.end(),
                              [](Lane& lane) { return lane.status != Status::exited; });
  const bool in_warp = stuck.status == Status::at_meeting;
  for (Lane& other : cluster.lanes) {
    const bool is_awaited =
        in_warp ? other.warp == stuck.warp && (stuck.mask & stuck.warp->live) >> other.laneid & 1
        : stuck.status == Status::at_cluster ? other.status != Status::exited
                                             : other.block == stuck.block;
    if (!is_awaited || (other.status == stuck.status && other.site == stuck.site &&
                        (!in_warp || other.mask == stuck.mask)))
      continue;
    const bool has_ended = other.status == Status::exited;
    fault(stuck, stuck.site,
          text("waits at a %s that not all threads reach: %s %s",
               in_warp ? "warp instruction" : "barrier",
               describe_thread(*cluster.launch, cluster.id, other.number).c_str(),
               has_ended ? "has ended" : "waits at another"),
          has_ended ? no_site : other.site);
  }
  fault(stuck, stuck.site,
        "waits at a barrier that not all threads reach: it expects more than the block has");
}
