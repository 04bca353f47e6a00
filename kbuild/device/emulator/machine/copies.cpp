// Copies that run in the background: cp.async, and those of the copy engine (TMA).
//
// The bytes move at once. Their stamps then keep every thread away until it has waited for them.
#include <algorithm>
#include <cstring>

#include "machine.hpp"

namespace {

constexpr u32 unit = 16;

struct TensorMap {  // as tensor_map_bytes() of execute.py packs it; the first axis is contiguous
  u64 address, sizes[5], strides[5];
  u32 box[5], axes, element_size, swizzle, mark, unused;
};
constexpr u32 tensor_map_mark = 0x70616d74;

u64 in_block(u64 address, u32 rank) {
  return shared_base + (u64(rank) << window_shift) + address % (1 << window_shift);
}

// Sixteen bytes on each side of a bulk copy. Outside a tensor, `global` is 0.
struct Piece {
  u64 shared, global;
};

void tally(Lane& lane, u32 site, const std::vector<Piece>& pieces) {
  if (!lane.cluster->launch->tallies) return;
  Tally& tally = lane.cluster->launch->tallies[site];
  u64 bytes = 0, last = 0;
  for (const Piece& piece : pieces) {
    if (piece.global >> region_shift < first_buffer_region) continue;
    bytes += unit;
    tally.sectors += std::exchange(last, piece.global / 32) != piece.global / 32;
  }
  tally.global_requests += bytes > 0, tally.global_bytes += bytes;
  tally.ideal_sectors += (bytes + 31) / 32;
}

void load(Lane& lane, u32 site, const std::vector<Piece>& pieces, u64 barrier, u32 ranks) {
  if (pieces.empty()) return;
  tally(lane, site, pieces);
  const u32 own = pieces[0].shared % (1ull << region_shift) >> window_shift;
  if (!ranks && barrier % (1ull << region_shift) >> window_shift != own)
    fault(lane, site, "copies to one block of its cluster, and signals an mbarrier in another");
  for (u32 rest = ranks ? ranks : 1u << own; rest; rest &= rest - 1) {
    const u32 rank = __builtin_ctz(rest);
    const u32 errand = errand_at(lane, site, in_block(barrier, rank), "a bulk copy");
    for (const Piece& piece : pieces) {
      u8 data[unit] = {};
      if (piece.global) {
        const u32 source_errand = piece.global >> region_shift == shared_region ? errand : 0;
        std::memcpy(data,
                    perform({lane, site, piece.global, unit, weak, reads, false, source_errand}),
                    unit);
      }
      std::memcpy(
          perform({lane, site, in_block(piece.shared, rank), unit, weak, writes, false, errand}),
          data, unit);
    }
    deliver(lane, site, in_block(barrier, rank), pieces.size() * unit);
  }
}

void store(Lane& lane, u32 site, const std::vector<Piece>& pieces) {
  tally(lane, site, pieces);
  BulkStore made{site, lane.bulk_groups, new_errand(lane, {"a bulk copy"})};
  for (const Piece& piece : pieces) {
    if (!piece.global) continue;
    const u8* data = perform({lane, site, piece.shared, unit, weak, reads, false, made.errand});
    std::memcpy(perform({lane, site, piece.global, unit, weak, writes, false, in_flight}), data,
                unit);
    made.targets.push_back(piece.global);
  }
  lane.bulk_stores.push_back(std::move(made));
}

std::vector<Piece> pieces_of(const TensorMap& map, u64 shared, const s32* corner) {
  const u32 row_bytes = map.box[0] * map.element_size;
  u64 rows = 1;
  for (u32 axis = 1; axis < map.axes; ++axis) rows *= map.box[axis];
  std::vector<Piece> pieces;
  for (u64 row = 0; row < std::min<u64>(rows, 1 << 16); ++row) {  // more would not fit anyway
    u64 start = map.address, rest = row;
    bool is_inside = true;
    for (u32 axis = 1; axis < map.axes; rest /= map.box[axis++]) {
      const u64 at = corner[axis] + s64(rest % map.box[axis]);
      is_inside &= at < map.sizes[axis];
      start += at * map.strides[axis];
    }
    for (u32 byte = 0; byte < row_bytes; byte += unit) {
      const u64 at = s64(corner[0]) * map.element_size + byte,
                end = map.sizes[0] * map.element_size;
      const u64 place = swizzled(shared + row * row_bytes + byte, map.swizzle);
      pieces.push_back({place, is_inside && at < end ? start + at : 0});
    }
  }
  return pieces;
}

void land_copies(Lane& lane, u32 before_group, u32 errand) {
  auto copy = lane.copies.begin();
  for (; copy != lane.copies.end() && copy->group < before_group; ++copy) {
    std::memcpy(&lane.block->shared[copy->to % (1 << window_shift)], copy->data, copy->size);
    restamp(lane, copy->to, copy->size, errand);
  }
  if (!errand) lane.copies.erase(lane.copies.begin(), copy);
}

}  // namespace

void kb_copy_async(Thread& thread, u32 site, u64 to, u64 from, u32 size, u32 from_size) {
  Lane& lane = lane_of(thread);
  if (from_size > size)
    fault(lane, site, text("copies %u bytes with a source size of %u", size, from_size));
  Copy copy{to, site, size, lane.copy_groups, {}};
  if (from_size)
    std::memcpy(copy.data, perform({lane, site, from, from_size, weak, reads}, nullptr, size),
                from_size);
  perform({lane, site, to, size, weak, writes, true, in_flight});
  lane.copies.push_back(copy);
}

void kb_commit_copies(Thread& thread) { ++lane_of(thread).copy_groups; }

void kb_wait_copies(Thread& thread, u32 groups_left) {
  Lane& lane = lane_of(thread);
  if (lane.copy_groups >= groups_left) land_copies(lane, lane.copy_groups - groups_left, 0);
}

void kb_arrive_after_copies(Thread& thread, u32 site, u64 barrier, bool is_counted) {
  Lane& lane = lane_of(thread);
  land_copies(lane, ~0u, errand_at(lane, site, barrier, "a cp.async"));
  lane.copies.clear();
  deliver(lane, site, barrier, 0);
  if (is_counted) kb_mbarrier_arrive(thread, site, barrier, 1, 0, false, false);
}

void kb_store_async(Thread& thread, u32 site, u64 to, const void* from, u32 size, u64 barrier) {
  Lane& lane = lane_of(thread);
  const u32 errand = errand_at(lane, site, barrier, "an st.async");
  std::memcpy(perform({lane, site, to, size, weak, writes, false, errand}), from, size);
  deliver(lane, site, barrier, size);
}

void kb_copy_bulk(Thread& thread, u32 site, u64 to, u64 from, u32 size, u64 barrier, u32 ranks) {
  Lane& lane = lane_of(thread);
  if (size % unit || size >= 1 << 20)
    fault(lane, site,
          text("copies %u bytes in bulk, which must be a multiple of 16 that fits", size));
  if (!to || !from) fault(lane, site, "copies in bulk through a null pointer");
  std::vector<Piece> pieces;
  for (u32 at = 0; at < size; at += unit)
    pieces.push_back(barrier ? Piece{to + at, from + at} : Piece{from + at, to + at});
  barrier ? load(lane, site, pieces, barrier, ranks) : store(lane, site, pieces);
}

void kb_copy_box(Thread& thread, u32 site, u64 shared, u64 map_address, const s32* corner, u32 axes,
                 u64 barrier, u32 ranks) {
  Lane& lane = lane_of(thread);
  TensorMap map;
  if (map_address >> region_shift == local_region)
    fault(lane, site, "uses a copy of a tensor map: declare it `const __grid_constant__`");
  std::memcpy(&map, perform({lane, site, map_address, sizeof map, weak, reads, false}, nullptr, 64),
              sizeof map);
  if (map.mark != tensor_map_mark)
    fault(lane, site, "uses a tensor map that is not set: does its `when` hold?");
  if (map.axes != axes)
    fault(lane, site, text("gives %u coordinate(s) for a tensor map of %u axes", axes, map.axes));
  if (shared % 128)
    refuse({lane, site, shared, unit, weak, barrier ? writes : reads},
           "which is misaligned: a box must start on a multiple of 128");
  if (s64(corner[0]) * map.element_size % unit)
    fault(lane, site,
          text("starts a box at column %d, which is not a multiple of 16 bytes", corner[0]));
  if (!barrier && *std::min_element(corner, corner + axes) < 0)
    fault(lane, site, "stores a box at a negative coordinate");
  const std::vector<Piece> pieces = pieces_of(map, shared, corner);
  barrier ? load(lane, site, pieces, barrier, ranks) : store(lane, site, pieces);
}

void kb_commit_bulk(Thread& thread) { ++lane_of(thread).bulk_groups; }

void kb_wait_bulk(Thread& thread, u32 groups_left, bool only_for_reads) {
  Lane& lane = lane_of(thread);
  auto made = lane.bulk_stores.begin();
  for (; made != lane.bulk_stores.end() && made->group + groups_left < lane.bulk_groups; ++made) {
    if (made->errand) witness(lane, std::exchange(made->errand, 0));
    if (only_for_reads) continue;
    for (const u64 address : made->targets) restamp(lane, address, unit, 0);
  }
  if (!only_for_reads) lane.bulk_stores.erase(lane.bulk_stores.begin(), made);
}

void end_copies(Lane& lane) {
  for (const BulkStore& made : lane.bulk_stores)
    if (made.errand && !made.targets.empty())
      fault(lane, made.site,
            "ends while this bulk copy may still be reading its block's shared memory: it needs a "
            "cp.async.bulk.wait_group");
  lane.copies.clear(), lane.bulk_stores.clear();
}

void kb_proxy_fence(Thread& thread) { lane_of(thread).cluster->proxy_time = tick(lane_of(thread)); }
