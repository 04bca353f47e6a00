// Brings the lanes of a warp together for a warp instruction. The last lane to arrive executes it
// for all of them.
#include "machine.hpp"

namespace {

template <class Visit>
void for_each_lane(Warp& warp, u32 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(warp.lanes[__builtin_ctz(mask)]);
}

[[noreturn]] void report_partial_warp(Lane& lane) {
  abort_launch(*lane.cluster->launch, LaunchStatus::partial_warp, lane.site,
               describe_thread(lane) +
                   " executes an instruction that needs all 32 lanes of its warp, but some lanes "
                   "have ended or do not exist");
}

// Orders all that each of the `members` has done before all that any of them does next.
void order_lanes(Lane& first, u32 members) {
  Warp& warp = *first.warp;
  Cluster& cluster = *first.cluster;
  const VectorClock* clock = nullptr;
  for_each_lane(warp, members, [&](Lane& lane) {
    if (lane.clock != clock) clock = join(cluster, clock, lane.clock);
  });
  const u32 now = tick(first);
  if (members == warp.live_mask) {
    warp.sync_time = now;
    if (cluster.launch->site_counts) flush_counts(*cluster.launch, warp);
  } else {
    std::vector<u32> times(32);
    for_each_lane(warp, members, [&](Lane& lane) { times[lane.laneid] = now; });
    clock = after_barrier(cluster, clock, warp.lanes->index, std::move(times));
  }
  for_each_lane(warp, members, [&](Lane& lane) { lane.clock = clock; });
}

// Executes the instruction that `first` waits at, if all live lanes of its mask wait there too.
// It wakes them all, except the one that is `running`.
bool try_warp_instruction(Lane& first, Lane* running, bool orders_memory) {
  Warp& warp = *first.warp;
  const u32 members = first.sync_mask & warp.live_mask;
  if (members & ~warp.waiting_mask) return false;
  bool all_agree = true;
  for_each_lane(warp, members, [&](Lane& lane) {
    all_agree &= lane.sync_mask == first.sync_mask && lane.operation == first.operation;
  });
  if (!all_agree) return false;

  if (first.operation) first.operation(warp.records, members);
  if (members == warp.live_mask || orders_memory) order_lanes(first, members);
  warp.waiting_mask &= ~members;
  // The last lane to be woken runs first, so this resumes them in ascending order.
  for (int i = 31; i >= 0; --i)
    if (((members >> i) & 1) && &warp.lanes[i] != running) wake(warp.lanes[i]);
  return true;
}

}  // namespace

void kb_warp_sync(Thread& thread, u32 site, u32 mask, WarpSync kind, WarpOperation operation,
                  void* record) {
  Lane& lane = lane_of(thread);
  Warp& warp = *lane.warp;
  if (!((mask >> lane.laneid) & 1)) {
    report(lane, Finding::warp_mask, site,
           format_text("is not in the mask 0x%08x of the warp instruction that it executes", mask));
    mask = 1u << lane.laneid;  // With a waiver, it executes the instruction alone.
  }
  lane.sync_mask = mask;
  lane.operation = operation;
  lane.site = site;
  warp.records[lane.laneid] = record;
  warp.waiting_mask |= 1u << lane.laneid;
  if (kind == WarpSync::whole_warp) {
    lane.needs_whole_warp = true;
    if (warp.live_mask != full_mask) report_partial_warp(lane);
  }
  if (!try_warp_instruction(lane, &lane, /*orders_memory=*/kind == WarpSync::syncwarp))
    suspend(lane, site, LaneState::at_warp_sync);
  lane.needs_whole_warp = false;
}

void leave_warp_syncs(Lane& lane) {
  Warp& warp = *lane.warp;
  u32 remaining = warp.waiting_mask;
  while (remaining) {
    Lane& waiter = warp.lanes[__builtin_ctz(remaining)];
    if (waiter.needs_whole_warp) report_partial_warp(waiter);
    const bool is_syncwarp = !waiter.operation;
    try_warp_instruction(waiter, nullptr, /*orders_memory=*/is_syncwarp);
    remaining &= remaining - 1;
    remaining &= warp.waiting_mask;
  }
}

// Lets the rest of the warp run as far as it can. The lanes that get here count as converged.
u32 kb_active_mask(Thread& thread, u32 site) {
  Lane& lane = lane_of(thread);
  lane.state = LaneState::at_active_mask;
  yield(lane, site, /*is_polling=*/false);
  const bool is_first_to_resume = lane.state == LaneState::at_active_mask;
  if (is_first_to_resume) {
    Warp& warp = *lane.warp;
    u32 converged = 0;
    for_each_lane(warp, warp.live_mask, [&](Lane& other) {
      if (other.state == LaneState::at_active_mask && other.site == site)
        converged |= 1u << other.laneid;
    });
    for_each_lane(warp, converged, [&](Lane& other) {
      other.state = LaneState::running;
      other.active_mask = converged;
    });
  }
  return lane.active_mask;
}
