// Counts sectors and bank conflicts.
//
// Lanes run one after another, so a warp's access has to be put together again: the nth access of
// each lane at a site, since the warp last synchronised, is taken as one access by the warp.
#include <algorithm>

#include "machine.hpp"

namespace {

constexpr u64 bank_bytes = 4;
constexpr u64 bank_count = 32;

// The distinct units of memory that some lanes of an access touch.
class TouchedUnits {
 public:
  // `unit_bytes` is a power of two.
  TouchedUnits(const WarpAccess& access, u32 lanes, u64 unit_bytes) {
    const int shift = __builtin_ctzll(unit_bytes);
    bool is_sorted = true;
    for (; lanes; lanes &= lanes - 1) {
      const u64 address = access.addresses[__builtin_ctz(lanes)];
      for (u64 unit = address >> shift; unit <= (address + access.size - 1) >> shift; ++unit) {
        if (end_ != units_ && unit == end_[-1]) continue;
        is_sorted &= end_ == units_ || unit > end_[-1];
        *end_++ = unit;
      }
    }
    if (is_sorted) return;
    std::sort(units_, end_);
    end_ = std::unique(units_, end_);
  }

  const u64* begin() const { return units_; }
  const u64* end() const { return end_; }
  u64 size() const { return end_ - units_; }

 private:
  u64 units_[32 * 33];  // A lane accesses at most 32 bytes.
  u64* end_ = units_;
};

void count_global(SiteCounts& counts, const WarpAccess& access) {
  const u32 unit_bytes = access.size & -access.size;  // The largest power of two that divides it.
  const u64 distinct_bytes = TouchedUnits(access, access.lanes, unit_bytes).size() * unit_bytes;
  ++counts.global_requests;
  counts.global_bytes += u64(__builtin_popcount(access.lanes)) * access.size;
  counts.sectors += TouchedUnits(access, access.lanes, sector_bytes).size();
  counts.ideal_sectors += (distinct_bytes + sector_bytes - 1) / sector_bytes;
}

// Shared memory serves 128 bytes in a pass: a whole warp's 4-byte accesses, half of its 8-byte
// ones, or a quarter of its 16-byte ones. Only lanes in the same pass can conflict.
void count_shared(SiteCounts& counts, const WarpAccess& access) {
  const u32 lanes_per_pass = std::min<u32>(32, bank_count * bank_bytes / access.size);
  ++counts.shared_requests;
  for (u32 first = 0; first < 32; first += lanes_per_pass) {
    const u32 pass_mask = u32((1ull << lanes_per_pass) - 1) << first;
    u32 words_by_bank[bank_count] = {};
    u32 most_words = 1;
    for (const u64 word : TouchedUnits(access, access.lanes & pass_mask, bank_bytes))
      most_words = std::max(most_words, ++words_by_bank[word % bank_count]);
    counts.bank_conflicts += most_words - 1;
  }
}

}  // namespace

// A generic access may go to either kind of memory, so a site has two keys: 2 * site for global
// memory, and 2 * site + 1 for shared.
void count_access(Lane& lane, u32 site, u64 address, u32 size) {
  const u32 key = region_of(address) == shared_region ? 2 * site + 1 : 2 * site;
  Warp& warp = *lane.warp;
  if (key >= warp.pending_accesses.size()) warp.pending_accesses.resize(key + 1);
  PendingAccesses& pending = warp.pending_accesses[key];
  if (pending.accesses.empty()) warp.pending_keys.push_back(key);
  const u32 nth = pending.count_by_lane[lane.laneid]++;
  if (nth == pending.accesses.size()) pending.accesses.emplace_back();
  WarpAccess& access = pending.accesses[nth];
  access.lanes |= 1u << lane.laneid;
  access.size = std::max(access.size, size);
  access.addresses[lane.laneid] = address;
}

void flush_counts(Launch& launch, Warp& warp) {
  for (const u32 key : warp.pending_keys) {
    PendingAccesses& pending = warp.pending_accesses[key];
    SiteCounts& counts = launch.site_counts[key / 2];
    const bool is_shared = key % 2;
    for (const WarpAccess& access : pending.accesses) {
      if (is_shared)
        count_shared(counts, access);
      else
        count_global(counts, access);
    }
    pending.accesses.clear();
    std::fill_n(pending.count_by_lane, 32, 0);
  }
  warp.pending_keys.clear();
}
