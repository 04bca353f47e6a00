// Tracks undefined values, so that one is a fault only when it is used.
//
// A value is undefined if it comes from unwritten memory, from an absent lane, or from a read that
// races. Tracking is slow, so a run starts without it and stops at the first such read. It is then
// made again, with a kernel that has a Taint beside each register, and with one for memory here.
//
// Most matrix instructions have no rules of their own. Their undefined inputs become all ones,
// which is a NaN in every format, and the results that this reaches are undefined.
#include <algorithm>
#include <cstring>

#include "machine.hpp"

namespace {

constexpr u32 max_origins = 1 << 17;  // After so many, each pair of sites gets only one more.
constexpr u32 max_racing_reads = 1 << 21;

Tracker& tracker_of(const Lane& lane) { return lane.cluster->launch->history->tracker; }

void require_tracking(Launch& launch, u32 site) {
  if (!launch.tracks_values) abort_launch(launch, LaunchStatus::needs_tracking, site, "");
}

u32 new_origin(const Access& access, Finding finding, std::string_view why, u32 other_site) {
  const Lane& lane = access.lane;
  Tracker& tracker = tracker_of(lane);
  if (tracker.origins.size() >= max_origins) {
    const u64 sites = u64(access.site) << 32 | other_site;
    const auto [last, is_new] = tracker.last_origins.try_emplace(sites, tracker.origins.size() + 1);
    if (!is_new) return last->second;
  }
  if (tracker.reasons.empty() || tracker.reasons.back() != why) tracker.reasons.emplace_back(why);
  tracker.origins.push_back({finding, lane.cluster->launch->number, access.site, other_site,
                             lane.cluster->id, lane.index, u32(tracker.reasons.size() - 1),
                             access.kind, access.size, access.address});
  return tracker.origins.size();
}

std::string describe_origin(const History& history, const Origin& origin) {
  const Launch& launch = *history.launches[origin.launch];
  std::string message = describe_thread(launch, origin.cluster, origin.thread) + " ";
  if (origin.size) message += describe_access(launch, origin.kind, origin.size, origin.address);
  return message + history.tracker.reasons[origin.reason];
}

// The hardware's own reads, of an mbarrier or a tensor map, never reach a register.
bool carries_value(const Access& access) {
  const bool is_mbarrier = !access.is_counted && (access.order & strong) && access.kind == reads;
  return access.lane.carry != Carry::nothing && !is_mbarrier && access.size <= ByteTaints::size;
}

// Marks the part of the access that is being checked.
void taint_part(const Access& access, u32 origin) {
  const u64 end = std::min(access.part + access.part_size, access.address + access.size);
  for (u64 at = std::max(access.part, access.address); at < end; ++at)
    access.lane.found.set(at - access.address, 0xff, origin);
}

RacingReadKey racing_read_key(const Access& access, u32 cluster, u32 site) {
  return {access.lane.cluster->launch->number, cluster, cell_site(site), access.part};
}

void load_taints(Tracker& tracker, const void* host, u32 size, ByteTaints& to) {
  if (tracker.memory.is_empty()) return;
  for (u32 i = 0, end; i < size; i = end) {
    const u64 address = reinterpret_cast<u64>(host) + i;
    u32 at = address % ByteTaints::size;
    end = std::min(size, i + ByteTaints::size - at);
    const ByteTaints* line = tracker.memory.line_at(address, /*may_add=*/false);
    if (!line || !line->has_any) continue;
    if (!to.has_any) {
      to.copy(i, *line, at, end - i);
      continue;
    }
    for (; i < end; ++at, ++i)
      if (line->bits[at] && !to.bits[i]) to.set(i, line->bits[at], line->origins[at]);
  }
}

void store_taints(Tracker& tracker, const void* host, u32 size, const ByteTaints& from) {
  if (tracker.memory.is_empty() && !from.has_any) return;
  for (u32 i = 0, end; i < size; i = end) {
    const u64 address = reinterpret_cast<u64>(host) + i;
    const u32 at = address % ByteTaints::size;
    const u32 first = i % ByteTaints::size;  // A larger parameter repeats the taints.
    end = std::min(size, i + ByteTaints::size - std::max(at, first));
    if (ByteTaints* line = tracker.memory.line_at(address, /*may_add=*/from.has_any))
      line->copy(at, from, first, end - i);
  }
}

void use(Lane& lane, u32 site, u32 origin_number, const std::string& how) {
  Launch& launch = *lane.cluster->launch;
  const Origin& origin = tracker_of(lane).origins[origin_number - 1];
  if (is_waived(launch, origin.finding, site)) return;
  LaunchResult& result = *launch.result;  // Only one host thread runs.
  result = {LaunchStatus::fault, origin.site, origin.other_site, {}, origin.finding};
  set_text(result.message, describe_origin(*launch.history, origin));
  result.origin_launch = origin.launch;
  result.use_site = site;
  set_text(result.use, "in " + describe_thread(lane) + ", the value " + how);
  launch.is_aborted = true;
  throw LaunchAborted();
}

void store(const Access& access, const u8* data, const ByteTaints& taints) {
  Lane& lane = access.lane;
  const Launch& launch = *lane.cluster->launch;
  const u64 index = access.region() - first_buffer_region;
  if (index >= launch.buffer_count || !launch.buffers[index].is_output)
    return store_taints(tracker_of(lane), data, access.size, taints);
  for (u32 i = 0; taints.has_any && i < access.size; ++i) {
    if (!taints.bits[i]) continue;
    const std::string place = describe_address(launch, access.address + i);
    return use(lane, access.site, taints.origins[i], "reaches " + place);
  }
}

u32& matrix_origin(Lane& lane) {
  return lane.block->matrix_origins[lane.carry == Carry::matrix_product];
}

// Returns a copy of the bytes in which the undefined elements are all ones.
u8* with_nans(Lane& lane, const u8* data, u32 size, const ByteTaints& taints) {
  u8* copy = tracker_of(lane).matrix_bytes;
  std::memcpy(copy, data, size);
  const u32 unit = lane.matrix_unit;
  u32 origin = matrix_origin(lane);
  for (u32 i = 0; i < size; ++i) {
    if (!taints.bits[i]) continue;
    const u32 element = i & -unit;
    for (u32 at = element; at < element + unit; at += 2) write_as<u16>(copy + at, 0xffff);
    origin = taints.origins[i];
  }
  matrix_origin(lane) = origin;
  return copy;
}

// Finds the elements that are all ones, if the block's matrix instructions have had any undefined.
ByteTaints taints_of_nans(Lane& lane, const void* value, u32 size) {
  ByteTaints taints;
  const u64 ones = ~0ull;
  const u32 unit = lane.matrix_unit;
  for (u32 at = 0; matrix_origin(lane) && at + unit <= size; at += unit) {
    if (std::memcmp(static_cast<const u8*>(value) + at, &ones, unit)) continue;
    for (u32 i = at; i < at + unit; ++i) taints.set(i, 0xff, matrix_origin(lane));
  }
  return taints;
}

struct TaintRecord {
  u32 source;
  Taint offered;
  Taint result;
};

void exchange_taints(void* const* records, u32 members) {
  Taint ballot{};
  for (u32 rest = members; rest; rest &= rest - 1) {
    const Taint offered = record_of<TaintRecord>(records, __builtin_ctz(rest)).offered;
    if (offered.bits) ballot = {ballot.bits | (rest & -rest), offered.origin};
  }
  for (u32 rest = members; rest && ballot.bits; rest &= rest - 1) {
    TaintRecord& mine = record_of<TaintRecord>(records, __builtin_ctz(rest));
    if (mine.source == from_ballot)
      mine.result = ballot;
    else if (mine.source == from_all_lanes)
      mine.result = {~0ull, ballot.origin};
    else if ((members >> mine.source) & 1)
      mine.result = record_of<TaintRecord>(records, mine.source).offered;
  }
}

}  // namespace

void report_undefined_read(const Access& access, Finding finding, std::string_view why,
                           u32 other_site) {
  Lane& lane = access.lane;
  if (is_waived(*lane.cluster->launch, finding, access.site, other_site)) return;
  require_tracking(*lane.cluster->launch, access.site);
  if (!carries_value(access)) return report(access, finding, std::string(why), other_site);
  if (access.part >= access.address && lane.found.bits[access.part - access.address]) return;
  taint_part(access, new_origin(access, finding, why, other_site));
}

void report_earlier_read(const Access& write, Epoch read, u32 read_site, const std::string& why) {
  Lane& lane = write.lane;
  Launch& launch = *lane.cluster->launch;
  if (is_waived(launch, Finding::race, write.site, read_site)) return;
  require_tracking(launch, write.site);
  Tracker& tracker = tracker_of(lane);
  if (!launch.defers_races || tracker.racing_reads.size() > max_racing_reads)
    return report(write, Finding::race, why, read_site);
  const bool is_same_cluster = read.cluster == lane.cluster->id;
  const u32 origin = new_origin(write, Finding::race, why, read_site);
  tracker.racing_reads[racing_read_key(write, read.cluster, read_site)].push_back(
      {u32(read.time), is_same_cluster ? lane.cluster->time : u32(read.time),
       is_same_cluster ? lane.index : ~0u, origin});
  // The first few are almost always enough to show a use, so the try ends early.
  if (++tracker.new_racing_reads > std::max<u64>(1024, 16 * tracker.old_racing_reads))
    access_fault(write, why, read_site);
}

bool taint_if_known_to_race(const Access& access) {
  const Lane& lane = access.lane;
  const auto& racing_reads = tracker_of(lane).racing_reads;
  if (racing_reads.empty() || access.kind != reads || !carries_value(access)) return false;
  const auto found = racing_reads.find(racing_read_key(access, lane.cluster->id, access.site));
  if (found == racing_reads.end()) return false;
  for (const RacingReads& each : found->second) {
    const u32 now = lane.cluster->time;
    if (now < each.first_time || now > each.last_time || lane.index == each.writer) continue;
    taint_part(access, each.origin);
    return true;
  }
  return false;
}

u8* track_access(const Access& access, const void* value, u8* data) {
  Lane& lane = access.lane;
  Tracker& tracker = tracker_of(lane);
  ByteTaints& found = lane.found;
  if (!carries_value(access)) {
    static constexpr ByteTaints defined;
    if (access.kind & writes) store(access, data, defined);
    return data;
  }
  const bool is_matrix = lane.carry >= Carry::matrix_move;
  if (access.kind == writes) {
    if (is_matrix && value)
      store(access, data, taints_of_nans(lane, value, access.size));
    else
      store(access, data, lane.carried);
    lane.carried.clear();
    return data;
  }

  load_taints(tracker, data, access.size, found);
  if (access.kind != reads) {
    ByteTaints result = lane.carried;
    for (u32 i = 0; lane.carry != Carry::exchange && i < access.size; ++i) {
      const ByteTaints& source = found.bits[i] ? found : lane.carried;
      if (!source.bits[i]) continue;
      for (u32 j = 0; j < access.size; ++j) result.set(j, 0xff, source.origins[i]);
    }
    store(access, data, result);
  }
  if (lane.carry == Carry::matrix_move && access.size == 16) {
    u8 row = 0;
    for (u32 i = 0; i < 8; ++i) row |= (read_as<u16>(found.bits + 2 * i) != 0) << i;
    lane.undefined_in_row = row;
  }
  if (is_matrix && found.has_any) data = with_nans(lane, data, access.size, found);
  if (found.has_any || lane.carried.has_any) lane.carried = found;
  found.clear();
  return data;
}

void kb_absent_lane(Thread& thread, u32 site, u32 source_lane) {
  Lane& lane = lane_of(thread);
  if (is_waived(*lane.cluster->launch, Finding::undefined_value, site)) return;
  require_tracking(*lane.cluster->launch, site);
  const std::string what =
      format_text("shuffles from lane %u, which does not take part in the shuffle", source_lane);
  const Access none{lane, site, /*address=*/0, /*size=*/0, weak, reads};
  kb_taint_stored(lane, 0, 4, {~0ull, new_origin(none, Finding::undefined_value, what, no_site)});
}

void kb_use(Thread& thread, u32 site, Taint taint, const char* how) {
  if (taint.bits) use(lane_of(thread), site, taint.origin, how);
}

void kb_carry(Thread& thread, Carry carry, u32 unit) {
  Lane& lane = lane_of(thread);
  lane.carry = carry;
  lane.matrix_unit = unit;
  lane.carried.clear();
}

void kb_taint_stored(Thread& thread, u32 offset, u32 size, Taint taint) {
  for (u32 i = 0; taint.bits && i < size && offset + i < ByteTaints::size; ++i)
    lane_of(thread).carried.set(offset + i, size > 8 ? 0xff : taint.bits >> 8 * i, taint.origin);
}

Taint kb_taint_loaded(Thread& thread, u32 offset, u32 size) {
  const ByteTaints& carried = lane_of(thread).carried;
  Taint taint{};
  for (u32 i = 0; carried.has_any && i < size && offset + i < ByteTaints::size; ++i) {
    const u64 bits = carried.bits[offset + i];
    if (bits) taint = {size > 8 ? ~0ull : taint.bits | bits << 8 * i, carried.origins[offset + i]};
  }
  return taint;
}

void kb_taint_parameter(Thread& thread, const void* slot, u32 size, bool is_store) {
  Lane& lane = lane_of(thread);
  if (is_store)
    store_taints(tracker_of(lane), slot, size, lane.carried);
  else
    load_taints(tracker_of(lane), slot, std::min(size, ByteTaints::size), lane.carried);
}

Taint kb_exchange_taint(Thread& thread, u32 site, u32 mask, u32 source, Taint offered) {
  TaintRecord mine{source, offered, kb_taint_loaded(thread, 0, 4)};  // See kb_absent_lane.
  kb_warp_sync(thread, site, mask, WarpSync::exchange, exchange_taints, &mine);
  return mine.result;
}

u64 kb_matrix_operand(Thread& thread, Taint taint) {
  if (!taint.bits) return 0;
  Lane& lane = lane_of(thread);
  lane.carried.clear();
  kb_taint_stored(lane, 0, 8, taint);
  const u8 zeros[8] = {};
  return read_as<u64>(with_nans(lane, zeros, 8, lane.carried));
}

Taint kb_matrix_result(Thread& thread, u64 value, MatrixResult type) {
  Lane& lane = lane_of(thread);
  const u32 origin = matrix_origin(lane);
  if (!origin) return {};
  const auto half_bits = [&](int shift) {
    return (value >> shift & 0x7fff) > 0x7c00 ? 0xffffull << shift : 0;
  };
  switch (type) {
    case MatrixResult::moved:
      lane.carried = taints_of_nans(lane, &value, 8);
      return kb_taint_loaded(lane, 0, 8);
    case MatrixResult::f16:
      return {half_bits(0) | half_bits(16), origin};
    case MatrixResult::f32:
      return {__builtin_isnan(bit_cast<float>(u32(value))) ? 0xffffffffull : 0, origin};
    case MatrixResult::f64:
      return {__builtin_isnan(bit_cast<double>(value)) ? ~0ull : 0, origin};
    default:  // Integers have no NaN, so every later product of the block counts as undefined.
      return {0xffffffffull, origin};
  }
}

void kb_track_sums(Thread& thread, Taint* taints, const u32* numbers) {
  Lane& lane = lane_of(thread);
  lane.taints = taints;
  lane.sum_numbers = numbers;
}

void mark_undefined_sums(Lane& lane, u32* sums, u32 count) {
  u32 origin = matrix_origin(lane);
  const Taint* const taints = lane.taints;
  const u32* const numbers = lane.sum_numbers;
  for (u32 i = 0; i < count; ++i) {
    const Taint& taint = taints[numbers[i]];
    if (!taint.bits) continue;
    sums[i] = ~0u;
    origin = taint.origin;
  }
  matrix_origin(lane) = origin;
}

void taint_marked_sums(Lane& lane, const u32* sums, u32 count) {
  const u32 origin = matrix_origin(lane);
  Taint* const taints = lane.taints;
  const u32* const numbers = lane.sum_numbers;
  for (u32 i = 0; i < count; ++i)
    taints[numbers[i]] = {origin && sums[i] == ~0u ? 0xffffffffull : 0, origin};
}

// Packed integers may well be all ones, so ldmatrix follows its elements exactly.
Taint kb_ldmatrix_result(Thread& thread, u32 matrix, bool is_transposed) {
  Lane& lane = lane_of(thread);
  Taint taint{0, matrix_origin(lane)};
  for (u32 half = 0; half < 2; ++half) {
    u32 row = lane.laneid / 4;
    u32 column = lane.laneid % 4 * 2 + half;
    if (is_transposed) std::swap(row, column);
    if (lane.warp->lanes[8 * matrix + row].undefined_in_row >> column & 1)
      taint.bits |= 0xffffull << 16 * half;
  }
  return taint;
}
