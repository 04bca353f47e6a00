// What the launches of one run leave for the later ones, and for questions about the results.
#include "machine.hpp"

namespace {

// Returns the slot of the cell's latest write, or -1. A strong write may not be in `last_write`.
int latest_write_slot(const ShadowCell& cell) {
  for (const int slot :
       {ShadowCell::latest_access, ShadowCell::kept_access, ShadowCell::last_write})
    if (cell.epochs[slot].is_write) return slot;
  return -1;
}

}  // namespace

Epoch latest_write(const ShadowCell& cell) {
  const int slot = latest_write_slot(cell);
  return slot < 0 ? Epoch{} : cell.epochs[slot];
}

History* kb_new_history() { return new History; }

void kb_delete_history(History* history) { delete history; }

bool kb_rewind_history(History* history) {
  Tracker& tracker = history->tracker;
  if (!tracker.new_racing_reads) return false;
  tracker.old_racing_reads += std::exchange(tracker.new_racing_reads, 0);
  history->launches.clear();
  history->printed.clear();
  tracker.memory = {};
  return true;
}

const char* kb_printed(const History* history) { return history->printed.c_str(); }

s32 kb_find_writer(const History* history, u64 address, LaunchResult* result) {
  for (s32 i = history->launches.size(); i-- > 0;) {
    const Launch& launch = *history->launches[i];
    const u64 index = region_of(address) - first_buffer_region;
    if (index >= launch.shadows.size() || !launch.shadows[index]) continue;
    const ShadowCell& cell =
        buffer_cell(launch, index, offset_in_region(address) >> launch.global_granule_shift);
    const int slot = latest_write_slot(cell);
    if (slot < 0) continue;
    const Epoch write = cell.epochs[slot];
    *result = {LaunchStatus::done, cell.sites[slot], no_site, {}};
    set_text(result->message, describe_thread(launch, write.cluster, write.thread));
    return i;
  }
  return -1;
}
