// Programmatic dependent launch. Launches run one after another here, so an overlapped launch is
// compared with the shadow memory that the launches ahead of it have left.
#include "machine.hpp"

namespace {

// A thread is safe once it, or a thread that it is ordered after, has waited.
bool is_after_wait(Lane& lane) {
  for (const Epoch wait : lane.cluster->grid_waits)
    if (happens_before(wait, lane, any_fence)) return true;
  return false;
}

}  // namespace

void find_launches_ahead(Launch& launch) {
  const auto& launches = launch.history->launches;
  launch.overlaps_caller = launch.overlaps == Overlap::stream;
  if (launch.overlaps != Overlap::nothing && launch.number > 0) {
    const Launch& ahead = *launches[launch.number - 1];
    launch.overlaps_caller = ahead.overlaps_caller && ahead.triggers_early;
    if (ahead.triggers_early) launch.launches_ahead = ahead.launches_ahead;
    launch.launches_ahead.push_back(&ahead);
  }
}

// The caller's kernel may be writing any buffer: an input, or scratch in an earlier call.
void check_overlap_with_caller(const Access& access) {
  Lane& lane = access.lane;
  if (!lane.cluster->launch->overlaps_caller) return;
  if (is_after_wait(lane))
    lane.may_overlap = false;
  else
    report(access, Finding::race,
           "which the caller's kernel may still be writing: a launch has `overlap_stream`, and no "
           "griddepcontrol.wait comes before the access");
}

// The kernel ahead may be writing the buffer, so even two reads of one address may differ. The
// words have all magnitudes, so that some of them pass the kernel's checks of range.
u8* speculative_bytes(const Access& access) {
  if ((access.kind & writes) || is_after_wait(access.lane)) return nullptr;
  Cluster& cluster = *access.lane.cluster;
  for (u32 i = 0; 4 * i < access.size; ++i) {
    const u64 bits = next_random(cluster.random_state);
    cluster.random_words[i] = s32(bits) >> (bits >> 59);
  }
  return reinterpret_cast<u8*>(cluster.random_words);
}

void check_overlap(const Access& access, u64 buffer_index) {
  Lane& lane = access.lane;
  for (const Launch* ahead : lane.cluster->launch->launches_ahead) {
    const u32 shift = ahead->global_granule_shift;
    const u64 last = (access.offset() + access.size - 1) >> shift;
    for (u64 granule = access.offset() >> shift; granule <= last; ++granule) {
      if (buffer_index >= ahead->shadows.size()) break;
      access.check_granule(granule, shift);
      const ShadowCell& cell = buffer_cell(*ahead, buffer_index, granule);
      for (int slot = 0; slot < ShadowCell::slot_count; ++slot) {
        const Epoch other = cell.epochs[slot];
        if (!other.cluster || !(other.is_write || (access.kind & writes))) continue;
        if (other.order & access.order & strong) continue;
        if (is_after_wait(lane)) {
          lane.may_overlap = false;
          return;
        }
        report_race(
            access, Finding::race,
            format_text("which the launch ahead may still be %s: this launch has `overlap`, "
                        "and no griddepcontrol.wait comes before the access",
                        other.is_write ? "writing" : "reading"),
            cell.sites[slot]);
      }
    }
  }
}

void kb_wait_for_previous_grid(Thread& thread) {
  Lane& lane = lane_of(thread);
  if (!std::exchange(lane.may_overlap, false)) return;
  lane.cluster->grid_waits.push_back(weak_epoch(lane, lane.cluster->time));
}

// If a launch lets the next one start before it has waited itself, that one overlaps both.
void kb_launch_dependents(Thread& thread) {
  Lane& lane = lane_of(thread);
  if (lane.may_overlap && !is_after_wait(lane)) lane.cluster->launch->triggers_early = true;
}
