// WGMMA. Each warp multiplies its own 16 rows when it issues the instruction, and the operands in
// shared memory count as being read until a warp of its warpgroup has waited for the group.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.hpp"

namespace {

constexpr u32 row_bytes = 32;  // of one instruction, along k
constexpr Format half{5, 10};

struct Issue {
  Lane* lane;
  u32 site;
  const Product& product;
  u32* sums;
  const u32* a;  // null if it is in shared memory
  u64 descriptors[2];
  bool adds;
};

u32 size_of(Factor type) { return type == Factor::tf32 ? 4 : type >= Factor::s8 ? 1 : 2; }

double decode(Factor type, const u8* bytes) {
  switch (type) {
    case Factor::f16:
      return kb_widen(peek<u16>(bytes), half);
    case Factor::bf16:
      return bit_cast<float>(u32(peek<u16>(bytes)) << 16);
    case Factor::tf32:
      return bit_cast<float>(peek<u32>(bytes) & ~0x1fffu);
    default:
      return type == Factor::s8 ? s8(*bytes) : *bytes;
  }
}

Warp* warpgroup_of(Lane& lane, u32 site) {
  const u32 thread = &lane - lane.block->lanes;
  if ((thread | 127) >= lane.cluster->launch->block_threads)
    fault(lane, site, "executes WGMMA, which needs a whole warpgroup of 128 threads");
  return lane.warp - thread / 32 % 4;
}

// The errand of the warpgroup's group with this number.
u32 errand_of(Lane& lane, u32 site, u32 group) {
  std::vector<u32>& errands = warpgroup_of(lane, site)->wgmma_errands;
  while (errands.size() <= group) errands.push_back(new_errand(lane, {"a wgmma"}));
  return errands[group];
}

// Reads `count` lines from `first` on, in the layout that a descriptor gives.
void fetch(const Issue& issue, int operand, u32 first, u32 count, Line* lines) {
  Lane& lane = *issue.lane;
  const u64 descriptor = issue.descriptors[operand];
  const auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
  const u32 start = field(0), leading = field(16), stride = field(32), phase = descriptor >> 49 & 7;
  const u32 swizzle = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0,
            span = std::max(swizzle, 16u);
  const Factor type = issue.product.types[operand];
  const u32 size = size_of(type), errand = errand_of(lane, issue.site, lane.warp->wgmma_groups);
  const double sign = issue.product.signs[operand];
  const auto piece = [&](u32 offset) {
    const u64 at = swizzled(start + offset - 128 * phase, swizzle) + 128 * phase;
    return perform(
        {lane, issue.site, shared_base + lane.window + at, 16, weak, reads, false, errand});
  };
  if (!issue.product.is_transposed[operand]) {
    for (u32 i = 0, line = first; i < count; ++i, ++line)
      for (u32 part = 0; part < 2; ++part) {
        const u8* data =
            piece(line / 8 * stride + line % 8 * span + part * (swizzle ? 16 : leading));
        for (u32 k = 0; k < 16 / size; ++k)
          lines[i].values[part * 16 / size + k] = sign * decode(type, data + k * size);
      }
    return;
  }
  const u32 along_lines = swizzle ? leading : stride, along_k = swizzle ? stride : leading;
  for (u32 i = 0, byte = 2 * first; i < count; i += 8, byte += 16)
    for (u32 k = 0; k < 16; ++k) {
      const u8* data =
          piece(byte / span * along_lines + byte % span + k % 8 * span + k / 8 * along_k);
      for (u32 j = 0; j < 8; ++j) lines[i + j].values[k] = sign * decode(type, data + 2 * j);
    }
}

// Tensor cores round an f32 sum towards zero.
u32 to_f32(double total) {
  if (total != total) return 0x7fffffff;
  const float nearest = total;
  return bit_cast<u32>(nearest) -
         (std::fabs(total) < 0x1p128 && std::fabs(nearest) > std::fabs(total));
}

void classify(Line* lines, u32 count, u32 depth) {
  for (Line* line = lines; line < lines + count; ++line) {
    const double *values = line->values, *end = values + depth;
    line->is_zero = std::all_of(values, end, [](double x) { return x == 0; });
    line->is_finite = std::all_of(values, end, [](double x) { return x - x == 0; });
  }
}

void multiply(void* const* records, u32) {
  const auto issue_of = [&](u32 lane) -> Issue& { return *static_cast<Issue*>(records[lane]); };
  const Issue& first = issue_of(0);
  const Product& product = first.product;
  const Factor type = product.types[0];
  const u32 size = size_of(type), depth = row_bytes / size;
  for (u32 lane = 1; lane < 32; ++lane)
    if (std::memcmp(issue_of(lane).descriptors, first.descriptors, sizeof first.descriptors))
      fault(*issue_of(lane).lane, first.site, "gives WGMMA other descriptors than lane 0 does");

  static thread_local Line a[16];
  if (!first.a)
    fetch(first, 0, 16 * (first.lane->warp - warpgroup_of(*first.lane, first.site)), 16, a);
  for (u32 lane = 0; first.a && lane < 32; ++lane)
    for (u32 r = 0; r < 4; ++r)
      for (u32 k = 0; k < 4 / size; ++k)
        a[lane / 4 + r % 2 * 8].values[(r / 2 * 16 + lane % 4 * 4) / size + k] =
            product.signs[0] *
            decode(type, reinterpret_cast<const u8*>(issue_of(lane).a + r) + k * size);
  classify(a, 16, depth);
  // The first warp to get here reads B for all four.
  Warp* warps = warpgroup_of(*first.lane, first.site);
  const auto [entry, is_new] = warps->wgmma_operands.try_emplace(first.lane->warp->wgmma_issued++);
  auto& [b, users] = entry->second;
  if (is_new) {
    b.resize(product.n);
    fetch(first, 1, 0, product.n, b.data());
    classify(b.data(), product.n, depth);
  }
  if (b.size() != product.n)
    fault(*first.lane, first.site, "executes another WGMMA than the rest of its warpgroup");

  const int least_exponent = type == Factor::f16 ? -14 : -126;
  for (u32 lane = 0; lane < 32; ++lane) {
    const Issue& own = issue_of(lane);
    for (u32 i = 0; i < product.n / 2; ++i) {
      const Line &row = a[lane / 4 + i / 2 % 2 * 8], &column = b[i / 4 * 8 + lane % 4 * 2 + i % 2];
      // Most of a ragged tile is zeros.
      const bool is_zero = (row.is_zero && column.is_finite) || (column.is_zero && row.is_finite);
      if (is_zero && !own.sums[product.sums_in_f16 ? i / 2 : i]) continue;
      const auto dot = [&](double c) {
        return is_zero ? c + 0.0
                       : kb_tensor_dot(row.values, column.values, depth, c, least_exponent);
      };
      if (size == 1) {
        s64 total = own.adds ? s32(own.sums[i]) : 0;
        for (u32 k = 0; k < depth; ++k) total += s64(row.values[k] * column.values[k]);
        own.sums[i] = product.saturates ? std::clamp<s64>(total, INT32_MIN, INT32_MAX) : total;
      } else if (product.sums_in_f16) {
        u8* place = reinterpret_cast<u8*>(own.sums) + 2 * i;
        const double total = dot(own.adds ? decode(Factor::f16, place) : 0);
        poke<u16>(place,
                  total != total ? 0x7fff : kb_narrow(total, half, Rounding::nearest, false));
      } else {
        own.sums[i] = to_f32(dot(own.adds ? bit_cast<float>(own.sums[i]) : 0));
      }
    }
  }
  if (++users == 4) warps->wgmma_operands.erase(entry);
}

}  // namespace

void kb_wgmma(Thread& thread, u32 site, const Product& product, u32* sums, const u32* a, u64 left,
              u64 right, bool adds) {
  Issue issue{&lane_of(thread), site, product, sums, a, {left, right}, adds};
  kb_meet(thread, site, ~0u, Meeting::whole_warp, multiply, &issue);
}

void kb_commit_wgmma(Thread& thread, u32 site) {
  Lane& lane = lane_of(thread);
  Warp* warps = warpgroup_of(lane, site);
  const auto commit = [](void* const* warp, u32) { ++static_cast<Warp*>(warp[0])->wgmma_groups; };
  kb_meet(thread, site, ~0u, Meeting::whole_warp, commit, lane.warp);
  for (Warp* warp = warps; lane.laneid == 0 && warp < warps + 4; ++warp)
    if (std::exchange(warp->awaits_warpgroup, false)) wake(*warp->lanes);
}

// A group is the whole warpgroup's, so it cannot end before all four warps have committed it.
void kb_wait_wgmma(Thread& thread, u32 site, u32 groups_left) {
  Lane& lane = lane_of(thread);
  Warp &own = *lane.warp, *warps = warpgroup_of(lane, site);
  for (; lane.laneid == 0 && own.wgmma_awaited + groups_left < own.wgmma_groups;
       ++own.wgmma_awaited) {
    while (std::any_of(warps, warps + 4,
                       [&](Warp& w) { return w.wgmma_groups <= own.wgmma_awaited; })) {
      own.awaits_warpgroup = true;
      wait(lane, site, Status::at_barrier);
    }
    witness(lane, errand_of(lane, site, own.wgmma_awaited));
  }
  kb_meet(thread, site, ~0u, Meeting::whole_warp, nullptr, nullptr);
}
