// mbarriers. Their state is kept beside shared memory, by the address of each.
#include <algorithm>

#include "machine.hpp"

namespace {

constexpr s32 most = (1 << 20) - 1;  // of arrivals, and of bytes
constexpr u32 most_time_outs = 8;

Mbarrier& find(Lane& lane, u32 site, u64 address) {
  if (address >> region_shift != shared_region)
    fault(lane, site, "uses an mbarrier that is not in shared memory");
  const Access access{lane, site, address, 8, strong, reads, false};
  const auto found = lane.cluster->mbarriers.find(address);
  if (found == lane.cluster->mbarriers.end())
    refuse(access, "as an mbarrier that nothing has initialised, or not before a barrier");
  perform(access);
  return found->second;
}

void wake_all(std::vector<Lane*>& parked) {
  std::sort(parked.begin(), parked.end(), std::greater<>());
  for (Lane* lane : parked) wake(*lane);
  parked.clear();
}

// All that `lane` has done or learnt comes before the end of this phase.
void publish(Mbarrier& barrier, Lane& lane, bool is_relaxed) {
  Cluster& cluster = *lane.cluster;
  std::vector<u32>& times = barrier.times;
  times.resize(cluster.lanes.size());
  const auto cover = [&](const Lane* first, u32 count, u32 time) {
    for (u32 i = first->number; i < first->number + count; ++i) times[i] = std::max(times[i], time);
  };
  const u32 now = is_relaxed ? lane.fence_time : tick(lane);
  cover(&lane, 1, now);
  cover(lane.warp->lanes, __builtin_popcount(lane.warp->all), std::min(now, lane.warp->time));
  cover(lane.block->lanes, cluster.launch->block_threads, std::min(now, lane.block->time));
  if (now) barrier.gathered = join(cluster, barrier.gathered, lane.known);
}

void settle(Mbarrier& barrier, Lane& lane, u32 site) {
  if (barrier.pending < 0)
    fault(lane, site,
          text("arrives at an mbarrier whose phase has had all of its %d arrival(s)",
               barrier.expected));
  if (std::abs(barrier.bytes) > most)
    fault(lane, site, text("takes an mbarrier's count of bytes to %d", barrier.bytes));
  if (barrier.pending || barrier.bytes) return;
  Cluster& cluster = *lane.cluster;
  barrier.ended = link_phase(cluster, barrier.gathered, barrier.id, ++barrier.phase,
                             std::exchange(barrier.times, {}));
  barrier.gathered = barrier.ended;
  barrier.pending = barrier.expected;
  barrier.last_joined = nullptr;
  cluster.time_outs = 0;
  if (cluster.launch->tallies) ++cluster.launch->tallies[site].barriers;
  wake_all(barrier.parked);
}

}  // namespace

void kb_mbarrier_init(Thread& thread, u32 site, u64 address, u32 count) {
  Lane& lane = lane_of(thread);
  if (address >> region_shift != shared_region || count < 1 || count > most)
    fault(lane, site,
          text("initialises an mbarrier for %u arrivals; it takes 1 to %d, in shared memory", count,
               most));
  perform({lane, site, address, 8, weak, writes, false});
  Mbarrier& barrier = lane.cluster->mbarriers[address];
  wake_all(barrier.parked);
  barrier = {++lane.cluster->mbarrier_count, s32(count), s32(count)};
}

void kb_mbarrier_invalidate(Thread& thread, u32 site, u64 address) {
  Lane& lane = lane_of(thread);
  wake_all(find(lane, site, address).parked);
  perform({lane, site, address, 8, weak, writes, false});
  lane.cluster->mbarriers.erase(address);
}

u64 kb_mbarrier_arrive(Thread& thread, u32 site, u64 address, u32 count, s32 bytes, bool drops,
                       bool is_relaxed) {
  Lane& lane = lane_of(thread);
  Mbarrier& barrier = find(lane, site, address);
  const u32 phase = barrier.phase;
  if (count) publish(barrier, lane, is_relaxed);
  barrier.bytes += bytes, barrier.pending -= count, barrier.expected -= drops * count;
  settle(barrier, lane, site);
  return phase;
}

bool kb_mbarrier_test(Thread& thread, u32 site, u64 address, u64 state, bool is_parity,
                      bool may_sleep) {
  Lane& lane = lane_of(thread);
  const auto has_ended = [&](const Mbarrier& barrier) {
    return is_parity ? (barrier.phase ^ state) & 1 : barrier.phase > state;
  };
  Mbarrier* barrier = &find(lane, site, address);
  if (!has_ended(*barrier)) {
    if (may_sleep) {
      barrier->parked.push_back(&lane);
      wait(lane, site, Status::at_mbarrier);
    } else {
      yield(lane, site, true);
    }
    barrier = &find(lane, site, address);
    if (!has_ended(*barrier)) return false;
  }
  // The lanes of a warp bring the same knowledge, so they can leave with one link.
  if (!barrier->last_joined || barrier->last_brought != lane.known) {
    barrier->last_brought = lane.known;
    barrier->last_joined = join(*lane.cluster, barrier->ended, lane.known);
  }
  lane.known = barrier->last_joined;
  return true;
}

u32 errand_at(Lane& lane, u32 site, u64 address, const char* what) {
  const Mbarrier& barrier = find(lane, site, address);
  return new_errand(lane, {what, barrier.id, barrier.phase});
}

void deliver(Lane& lane, u32 site, u64 address, u32 bytes) {
  Mbarrier& barrier = find(lane, site, address);
  publish(barrier, lane, false);
  barrier.bytes -= bytes;
  settle(barrier, lane, site);
}

// `try_wait` may give up, and a kernel may count on that. One that only tries again is stuck.
bool time_out_waits(Cluster& cluster) {
  Mbarrier* stuck = nullptr;
  const auto progress = [](const Mbarrier& b) { return !b.pending + (b.pending < b.expected); };
  for (auto& [address, barrier] : cluster.mbarriers)
    if (!barrier.parked.empty() && (!stuck || progress(barrier) > progress(*stuck)))
      stuck = &barrier;
  if (!stuck) return false;
  if (++cluster.time_outs > most_time_outs) {
    Lane& lane = **std::min_element(stuck->parked.begin(), stuck->parked.end());
    fault(lane, lane.site,
          text("waits at an mbarrier whose phase %u never ends: it has had %d of %d arrival(s)",
               stuck->phase, stuck->expected - stuck->pending, stuck->expected) +
              (stuck->bytes ? text(", and %d bytes %s than were announced", std::abs(stuck->bytes),
                                   stuck->bytes > 0 ? "fewer" : "more")
                            : ""));
  }
  for (auto& [address, barrier] : cluster.mbarriers) wake_all(barrier.parked);
  return true;
}
