// Sectors and bank conflicts. Lanes run one after another, so the nth access of each lane at a
// site, since the warp last came together, is taken as one access by the warp.
#include <algorithm>

#include "machine.hpp"

namespace {

constexpr u64 sector_bytes = 32, bank_bytes = 4, banks = 32;

// The distinct multiples of `unit` that these lanes touch.
std::vector<u64> touched(const WarpAccess& access, u32 lanes, u64 unit) {
  std::vector<u64> units;
  for (; lanes; lanes &= lanes - 1) {
    const u64 address = access.addresses[__builtin_ctz(lanes)];
    for (u64 at = address / unit; at <= (address + access.size - 1) / unit; ++at)
      units.push_back(at);
  }
  std::sort(units.begin(), units.end());
  units.erase(std::unique(units.begin(), units.end()), units.end());
  return units;
}

void tally_global(Tally& tally, const WarpAccess& access) {
  const u64 distinct_bytes = touched(access, access.lanes, access.size & -access.size).size() *
                             (access.size & -access.size);
  ++tally.global_requests;
  tally.global_bytes += u64(__builtin_popcount(access.lanes)) * access.size;
  tally.sectors += touched(access, access.lanes, sector_bytes).size();
  tally.ideal_sectors += (distinct_bytes + sector_bytes - 1) / sector_bytes;
}

// Shared memory serves 128 bytes at a time: a warp's words, or a half or quarter of wider accesses.
void tally_shared(Tally& tally, const WarpAccess& access) {
  const u32 together = std::min<u32>(32, banks * bank_bytes / access.size);
  ++tally.shared_requests;
  for (u32 first = 0; first < 32; first += together) {
    u32 words[banks] = {}, most = 1;
    for (const u64 word :
         touched(access, access.lanes & u32((1ull << together) - 1) << first, bank_bytes))
      most = std::max(most, ++words[word % banks]);
    tally.bank_conflicts += most - 1;
  }
}

}  // namespace

void count_access(Lane& lane, u32 site, u64 address, u32 size) {
  SiteAccesses& accesses =
      lane.warp->accesses[2 * site + (address >> region_shift == shared_region)];
  const u32 nth = accesses.made[lane.laneid]++;
  if (nth == accesses.list.size()) accesses.list.emplace_back();
  WarpAccess& access = accesses.list[nth];
  access.lanes |= 1u << lane.laneid;
  access.size = std::max(access.size, size);
  access.addresses[lane.laneid] = address;
}

void settle_counts(Launch& launch, Warp& warp) {
  for (const auto& [key, accesses] : warp.accesses)
    for (const WarpAccess& access : accesses.list)
      (key % 2 ? tally_shared : tally_global)(launch.tallies[key / 2], access);
  warp.accesses.clear();
}
