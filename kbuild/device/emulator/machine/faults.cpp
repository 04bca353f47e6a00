// Aborts a launch, and writes the message that says why.
#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "machine.hpp"

namespace {

// Returns an address's offset, measured from the same origin as a MemoryRange's `start`.
s64 offset_for_range(u64 address) {
  return region_of(address) == shared_region ? offset_in_window(address)
                                             : offset_in_region(address);
}

// Returns the buffer or shared array that an address is in or is nearest to, or null.
const MemoryRange* nearest_range(const Launch& launch, u64 address) {
  if (region_of(address) != shared_region) {
    const u64 index = region_of(address) - first_buffer_region;
    return index < launch.buffer_count ? &launch.buffers[index] : nullptr;
  }
  const s64 at = offset_for_range(address);
  const auto gap = [at](const MemoryRange& array) {
    return std::max({s64(array.start) - at, at - s64(array.start + array.size) + 1, 0ll});
  };
  const MemoryRange* nearest = nullptr;
  for (u32 i = 0; i < launch.shared_array_count; ++i) {
    const MemoryRange& array = launch.shared_arrays[i];
    if (!nearest || gap(array) < gap(*nearest)) nearest = &array;
  }
  return nearest;
}

const char* verb_of(u32 kind) {
  if (kind == reads) return "reads";
  if (kind == writes) return "writes";
  return "updates";
}

// Returns whether `stuck` needs `other` to reach the same barrier or warp instruction.
bool is_waiting_for(const Lane& stuck, const Lane& other) {
  switch (stuck.state) {
    case LaneState::at_warp_sync: {
      const u32 members = stuck.sync_mask & stuck.warp->live_mask;
      return other.warp == stuck.warp && ((members >> other.laneid) & 1);
    }
    case LaneState::at_cluster_barrier:
      return other.state != LaneState::exited;
    default:
      return other.block == stuck.block;
  }
}

bool waits_at_same_place(const Lane& a, const Lane& b) {
  if (a.state != b.state || a.site != b.site) return false;
  return a.state != LaneState::at_warp_sync || a.sync_mask == b.sync_mask;
}

// `what` continues a sentence whose subject is the thread.
[[noreturn]] void abort_at(Lane& lane, LaunchStatus status, u32 site, const std::string& what,
                           u32 other_site = no_site, Finding finding = Finding::none) {
  abort_launch(*lane.cluster->launch, status, site, describe_thread(lane) + " " + what, other_site,
               finding);
}

}  // namespace

std::string format_text(const char* format, ...) {
  char buffer[sizeof(LaunchResult::message)];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(buffer, sizeof buffer, format, arguments);
  va_end(arguments);
  return buffer;
}

std::string describe_thread(const Launch& launch, u32 cluster_id, u32 thread) {
  u32 geometry[geometry_registers][3];
  compute_geometry(launch, cluster_id - 1, thread / launch.block_threads, geometry);
  const u32* ctaid = geometry[u32(Special::ctaid)];
  const u32* ntid = launch.block;
  const u32 n = thread % launch.block_threads;
  return format_text("thread (%u, %u, %u) of block (%u, %u, %u)", n % ntid[0],
                     n / ntid[0] % ntid[1], n / ntid[0] / ntid[1], ctaid[0], ctaid[1], ctaid[2]);
}

std::string describe_thread(const Lane& lane) {
  return describe_thread(*lane.cluster->launch, lane.cluster->id, lane.index);
}

void abort_launch(Launch& launch, LaunchStatus status, u32 site, const std::string& message,
                  u32 other_site, Finding finding) {
  const bool is_first = !launch.is_aborted.exchange(true);
  if (is_first) {
    *launch.result = {status, site, other_site, {}, finding};
    set_text(launch.result->message, message);
  }
  throw LaunchAborted();
}

void note_out_of_memory(Launch& launch) {
  if (!launch.is_aborted.exchange(true))
    *launch.result = {LaunchStatus::too_large, no_site, no_site, "the host is out of memory"};
}

void fault(Lane& lane, u32 site, const std::string& what, u32 other_site) {
  abort_at(lane, LaunchStatus::fault, site, what, other_site);
}

std::string describe_address(const Launch& launch, u64 address) {
  if (const MemoryRange* range = nearest_range(launch, address)) {
    const s64 byte = offset_for_range(address) - range->start;
    const s64 size = range->element_size;
    s64 element = byte / size;
    if (byte % size < 0) --element;  // Round down, and not towards zero.
    return format_text("%s %lld of %s", size > 1 ? "element" : "byte", element, range->name);
  }
  if (region_of(address) == local_region)
    return format_text("byte %llu of its local memory", offset_in_region(address));
  return format_text("address 0x%llx", address);
}

std::string describe_access(const Launch& launch, u32 kind, u32 size, u64 address) {
  return format_text("%s %u byte(s) at %s, ", verb_of(kind), size,
                     describe_address(launch, address).c_str());
}

std::string describe_access(const Access& access) {
  return describe_access(*access.lane.cluster->launch, access.kind, access.size, access.address);
}

void access_fault(const Access& access, const std::string& why, u32 other_site) {
  fault(access.lane, access.site, describe_access(access) + why, other_site);
}

bool is_waived(Launch& launch, Finding finding, u32 site, u32 other_site) {
  const u8 bit = 1 << u32(finding);
  bool is_found = false;
  for (const u32 each : {site, other_site}) {
    if (each == no_site || !(launch.site_findings[each].waived & bit)) continue;
    __atomic_fetch_or(&launch.site_findings[each].used_waivers, bit, __ATOMIC_RELAXED);
    is_found = true;
  }
  return is_found;
}

void report(Lane& lane, Finding finding, u32 site, const std::string& what, u32 other_site) {
  if (is_waived(*lane.cluster->launch, finding, site, other_site)) return;
  abort_at(lane, LaunchStatus::fault, site, what, other_site, finding);
}

void report(const Access& access, Finding finding, const std::string& why, u32 other_site) {
  report(access.lane, finding, access.site, describe_access(access) + why, other_site);
}

void warn(Lane& lane, Finding finding, u32 site, const std::string& what, u32 other_site) {
  Launch& launch = *lane.cluster->launch;
  if (is_waived(launch, finding, site, other_site)) return;
  const u8 bit = 1 << u32(finding);
  if (__atomic_fetch_or(&launch.site_findings[site].warned, bit, __ATOMIC_RELAXED) & bit) return;
  LaunchResult warning{LaunchStatus::done, site, other_site, {}, finding};
  set_text(warning.message, describe_thread(lane) + " " + what);
  launch.warn(&warning);
}

void out_of_bounds(const Access& access) {
  const MemoryRange* range = nearest_range(*access.lane.cluster->launch, access.address);
  if (!range && access.region() == 0)
    abort_at(access.lane, LaunchStatus::null_pointer, access.site,
             describe_access(access) +
                 "which is out of bounds: it is in no buffer, and its pointer may be null");
  if (!range) access_fault(access, "which is out of bounds: it is in no buffer");
  const bool is_before = u64(offset_for_range(access.address)) < range->start;
  access_fault(access, format_text("which is out of bounds: %s of %s",
                                   is_before ? "before the start" : "past the end", range->name));
}

void misaligned(const Access& access, const std::string& rule) {
  abort_at(access.lane, LaunchStatus::misaligned, access.site,
           describe_access(access) + "which is misaligned: " + rule);
}

// Names the first thread that is stuck, and a thread that it waits for in vain.
void report_deadlock(Cluster& cluster) {
  Lane& stuck = *std::find_if(cluster.lanes.begin(), cluster.lanes.end(),
                              [](Lane& lane) { return lane.state != LaneState::exited; });
  const char* what = stuck.state == LaneState::at_warp_sync ? "warp instruction" : "barrier";
  for (Lane& other : cluster.lanes) {
    if (!is_waiting_for(stuck, other) || waits_at_same_place(stuck, other)) continue;
    const bool has_ended = other.state == LaneState::exited;
    fault(stuck, stuck.site,
          format_text("waits at a %s that not all threads reach: %s %s", what,
                      describe_thread(other).c_str(),
                      has_ended ? "has ended" : "waits at another one"),
          has_ended ? no_site : other.site);
  }
  fault(
      stuck, stuck.site,
      "waits at a barrier that not all threads reach: it expects more threads than the block has");
}

void kb_check_wide_address(Thread& thread, u32 site, u64 address, u64 meant) {
  Lane& lane = lane_of(thread);
  Launch& launch = *lane.cluster->launch;
  const Access access{lane, site, meant, 1, weak, reads};
  // A hash wraps on purpose, and its wide value lies far outside any buffer.
  if (access.region() != region_of(address) || access.region() < first_buffer_region) return;
  const MemoryRange* buffer = nearest_range(launch, meant);
  if (!buffer || access.offset() - buffer->start >= buffer->size) return;
  const s64 element = s64(offset_in_region(address) - buffer->start) / s64(buffer->element_size);
  abort_at(lane, LaunchStatus::wrapped_offset, site,
           format_text(
               "computes an offset that wraps in 32 bits: it accesses element %lld in place of %s",
               element, describe_address(launch, meant).c_str()));
}

void kb_trap(Thread& thread, u32 site, const char* what) { fault(lane_of(thread), site, what); }

void kb_misaligned(Thread& thread, u32 site, const char* what) {
  abort_at(lane_of(thread), LaunchStatus::misaligned, site, what);
}

void kb_unsupported(Thread& thread, u32 site) {
  abort_launch(*lane_of(thread).cluster->launch, LaunchStatus::unsupported, site, "");
}

void kb_assert_failed(Thread& thread, u32 site, u64 message) {
  const std::string condition = read_string(thread, site, message);
  fault(lane_of(thread), site, "fails the assertion `" + condition + "`");
}
