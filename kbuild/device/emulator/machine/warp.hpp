// The instructions that exchange registers within a warp.
//
// Each lane passes a record of its operands to kb_warp_sync. When all have arrived, a WarpOperation
// computes every lane's results in those records.
#pragma once

#include "abi.hpp"

#define KB_FOR_EACH_LANE(lane, mask)    \
  for (u32 lane = 0; lane < 32; ++lane) \
    if (((mask) >> lane) & 1)

// A lane's record for shfl, vote, match, redux and elect.
struct Exchange {
  u64 operand;
  u32 source_lane = 0;  // Only shfl has one.
  u32 result = 0;
  bool predicate = false;  // The second result, as in `d|p`.
  bool is_source_absent = false;
};

KB_INLINE Exchange exchange(Thread& t, u32 site, u32 mask, WarpOperation operation, Exchange mine) {
  kb_warp_sync(t, site, mask, WarpSync::exchange, operation, &mine);
  return mine;
}

inline void read_source_lanes(void* const* records, u32 members) {
  KB_FOR_EACH_LANE(lane, members) {
    Exchange& mine = record_of<Exchange>(records, lane);
    if ((members >> mine.source_lane) & 1)
      mine.result = record_of<Exchange>(records, mine.source_lane).operand;
    else
      mine.is_source_absent = true;
  }
}

enum class Shuffle { up, down, bfly, idx };

// `a`, `b` and `c` are the operands of shfl.sync, as the PTX ISA names them.
template <Shuffle Mode>
inline Exchange shuffle(Thread& t, u32 site, u32 a, u32 b, u32 c, u32 mask) {
  const int lane = t.laneid;
  const int offset = b & 31;
  const int segment_mask = (c >> 8) & 31;
  const int segment_start = lane & segment_mask;
  const int limit = segment_start | (c & 31 & ~segment_mask);
  int source;
  if constexpr (Mode == Shuffle::up)
    source = lane - offset;
  else if constexpr (Mode == Shuffle::down)
    source = lane + offset;
  else if constexpr (Mode == Shuffle::bfly)
    source = lane ^ offset;
  else
    source = segment_start | (offset & ~segment_mask);
  const bool is_in_range = Mode == Shuffle::up ? source >= limit : source <= limit;
  if (!is_in_range) source = lane;
  const Exchange done =
      exchange(t, site, mask, read_source_lanes, {a, u32(source), 0, is_in_range});
  if (done.is_source_absent) kb_absent_lane(t, site, source);
  return done;
}

enum class Vote { all, any, uni, ballot };

template <Vote Mode>
void vote(void* const* records, u32 members) {
  u32 ballot = 0;
  KB_FOR_EACH_LANE(lane, members) {
    ballot |= u32(record_of<Exchange>(records, lane).operand) << lane;
  }
  u32 result = ballot;
  if constexpr (Mode == Vote::all) result = ballot == members;
  if constexpr (Mode == Vote::any) result = ballot != 0;
  if constexpr (Mode == Vote::uni) result = ballot == members || ballot == 0;
  KB_FOR_EACH_LANE(lane, members) { record_of<Exchange>(records, lane).result = result; }
}

template <bool IsAll>
void match(void* const* records, u32 members) {
  KB_FOR_EACH_LANE(lane, members) {
    Exchange& mine = record_of<Exchange>(records, lane);
    KB_FOR_EACH_LANE(other, members) {
      if (record_of<Exchange>(records, other).operand == mine.operand) mine.result |= 1u << other;
    }
    mine.predicate = mine.result == members;
    if (IsAll && !mine.predicate) mine.result = 0;
  }
}

template <class T, T (*Reduce)(T, T)>
void redux(void* const* records, u32 members) {
  T total = record_of<Exchange>(records, __builtin_ctz(members)).operand;
  const u32 all_but_first = members & (members - 1);
  KB_FOR_EACH_LANE(lane, all_but_first) {
    total = Reduce(total, record_of<Exchange>(records, lane).operand);
  }
  KB_FOR_EACH_LANE(lane, members) { record_of<Exchange>(records, lane).result = total; }
}

inline void elect(void* const* records, u32 members) {
  const u32 leader = __builtin_ctz(members);
  KB_FOR_EACH_LANE(lane, members) {
    Exchange& mine = record_of<Exchange>(records, lane);
    mine.result = leader;
    mine.predicate = lane == leader;
  }
}
