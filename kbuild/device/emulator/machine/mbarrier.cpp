// mbarriers. Their state is not in the 8 bytes of shared memory, but in a map from their addresses.
#include <algorithm>

#include "machine.hpp"

namespace {

constexpr s32 max_count = (1 << 20) - 1;  // PTX's limit for both arrivals and transaction bytes.
constexpr u32 max_timeouts = 8;

Mbarrier& find_mbarrier(Lane& lane, u32 site, u64 address) {
  if (region_of(address) != shared_region)
    fault(lane, site, "uses an mbarrier that is not in shared memory");
  Access access{lane, site, address, 8, strong, reads, /*is_counted=*/false};
  access.uses_mbarrier = true;
  const auto found = lane.cluster->mbarriers.find(address);
  if (found == lane.cluster->mbarriers.end())
    access_fault(access,
                 "as an mbarrier that nothing has initialised yet: mbarrier.init is missing, or a "
                 "barrier after it");
  check_access(access);
  return found->second;
}

// Orders all that happens before `lane` before the completion of the current phase.
void release_into_phase(Mbarrier& barrier, Lane& lane, bool is_relaxed) {
  Cluster& cluster = *lane.cluster;
  add_arrival(barrier.arrivals, lane, is_relaxed);
  if (!is_relaxed || lane.fence_times != TimeByReach{})
    barrier.clock = join(cluster, barrier.clock, lane.clock);
}

void try_complete_phase(Mbarrier& barrier, Lane& lane, u32 site) {
  if (barrier.pending < 0)
    fault(lane, site,
          format_text("arrives at an mbarrier whose phase has already had all of its %d arrival(s)",
                      barrier.expected));
  if (std::abs(barrier.tx_bytes) > max_count)
    fault(lane, site,
          format_text("takes an mbarrier's transaction count to %d bytes, but the limit is %d",
                      barrier.tx_bytes, max_count));
  if (barrier.pending || barrier.tx_bytes) return;

  Cluster& cluster = *lane.cluster;
  ++barrier.phase;
  barrier.completed_clock = after_arrivals(
      cluster, barrier.clock, std::exchange(barrier.arrivals, {}), barrier.id, barrier.phase);
  barrier.clock = barrier.completed_clock;
  barrier.pending = barrier.expected;
  barrier.clock_after_wait = nullptr;
  cluster.timeouts = 0;
  if (cluster.launch->site_counts) ++cluster.launch->site_counts[site].barriers;
  wake_all(barrier.waiters);
}

// Ranks how near a phase is to completion. The nearest one best explains a deadlock.
int phase_progress(const Mbarrier& barrier) {
  const int has_some_arrivals = barrier.pending < barrier.expected;
  const int has_all_arrivals = barrier.pending == 0;
  return has_some_arrivals + has_all_arrivals;
}

[[noreturn]] void report_stuck_phase(const Mbarrier& barrier) {
  Lane& lane = **std::min_element(barrier.waiters.begin(), barrier.waiters.end());
  std::string message =
      format_text("waits at an mbarrier whose phase %u never ends: it has had %d of %d arrival(s)",
                  barrier.phase, barrier.expected - barrier.pending, barrier.expected);
  if (barrier.tx_bytes)
    message += format_text(", and %d bytes %s than were announced with expect_tx",
                           std::abs(barrier.tx_bytes), barrier.tx_bytes > 0 ? "fewer" : "more");
  fault(lane, lane.site, message);
}

}  // namespace

void kb_mbarrier_init(Thread& thread, u32 site, u64 address, u32 count) {
  Lane& lane = lane_of(thread);
  if (region_of(address) != shared_region || count < 1 || count > max_count)
    fault(lane, site,
          format_text("initialises an mbarrier for %u arrivals, but an mbarrier must be in shared "
                      "memory, and expect 1 to %d",
                      count, max_count));
  check_access(hardware_access(lane, site, address, 8, writes));
  Mbarrier& barrier = lane.cluster->mbarriers[address];
  wake_all(barrier.waiters);
  barrier = {++lane.cluster->last_mbarrier_id, /*expected=*/s32(count), /*pending=*/s32(count)};
}

void kb_mbarrier_invalidate(Thread& thread, u32 site, u64 address) {
  Lane& lane = lane_of(thread);
  wake_all(find_mbarrier(lane, site, address).waiters);
  check_access(hardware_access(lane, site, address, 8, writes));
  lane.cluster->mbarriers.erase(address);
}

// Returns the number of the phase that the lane arrived in, which serves as PTX's opaque state.
u64 kb_mbarrier_arrive(Thread& thread, u32 site, u64 address, u32 count, s32 tx_bytes, bool drops,
                       bool is_relaxed) {
  Lane& lane = lane_of(thread);
  Mbarrier& barrier = find_mbarrier(lane, site, address);
  const u32 phase = barrier.phase;
  if (count) release_into_phase(barrier, lane, is_relaxed);
  barrier.tx_bytes += tx_bytes;
  barrier.pending -= count;
  if (drops) barrier.expected -= count;
  try_complete_phase(barrier, lane, site);
  return phase;
}

bool kb_mbarrier_test(Thread& thread, u32 site, u64 address, u64 state, bool is_parity,
                      bool may_suspend) {
  Lane& lane = lane_of(thread);
  const auto has_completed = [&](const Mbarrier& barrier) {
    return is_parity ? (barrier.phase ^ state) & 1 : barrier.phase > state;
  };
  Mbarrier* barrier = &find_mbarrier(lane, site, address);
  if (!has_completed(*barrier)) {
    if (may_suspend) {
      barrier->waiters.push_back(&lane);
      suspend(lane, site, LaneState::at_mbarrier);
    } else {
      yield(lane, site, /*is_polling=*/true);
    }
    barrier = &find_mbarrier(lane, site, address);  // It may have been invalidated meanwhile.
    if (!has_completed(*barrier)) return false;
  }
  // The lanes of a warp usually come with the same clock, so they can share one new node.
  if (!barrier->clock_after_wait || barrier->clock_before_wait != lane.clock) {
    barrier->clock_before_wait = lane.clock;
    barrier->clock_after_wait = join(*lane.cluster, barrier->completed_clock, lane.clock);
  }
  lane.clock = barrier->clock_after_wait;
  return true;
}

u32 start_async_op_on_mbarrier(Lane& lane, u32 site, u64 address, const char* description) {
  const Mbarrier& barrier = find_mbarrier(lane, site, address);
  return start_async_op(lane, {description, barrier.id, barrier.phase});
}

void complete_tx(Lane& lane, u32 site, u64 address, u32 bytes) {
  Mbarrier& barrier = find_mbarrier(lane, site, address);
  release_into_phase(barrier, lane, /*is_relaxed=*/false);
  barrier.tx_bytes -= bytes;
  try_complete_phase(barrier, lane, site);
}

// This is called when no lane can run. try_wait is allowed to time out, and a kernel may count on
// that. If the kernel only tries again, several times over, it is deadlocked.
bool time_out_waits(Cluster& cluster) {
  const Mbarrier* stuck = nullptr;
  for (auto& [address, barrier] : cluster.mbarriers) {
    if (barrier.waiters.empty()) continue;
    if (!stuck || phase_progress(barrier) > phase_progress(*stuck)) stuck = &barrier;
  }
  if (!stuck) return false;
  if (++cluster.timeouts > max_timeouts) report_stuck_phase(*stuck);
  for (auto& [address, barrier] : cluster.mbarriers) wake_all(barrier.waiters);
  return true;
}
