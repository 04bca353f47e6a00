// WGMMA. Each warp computes its own 16 rows at once, when it issues the instruction.
//
// For the race check, the operands in shared memory are read by an AsyncOp, one for each commit
// group. It is complete when a warp of the warpgroup has waited for that group.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "hopper.hpp"
#include "machine.hpp"
#include "tensor_sums.hpp"

namespace {

constexpr u32 k_bytes = 32;       // One instruction covers this many bytes along k, for every type.
constexpr int fp8_sum_bits = 13;  // A sum of fp8 products has only this many fraction bits.
enum WgmmaOperand { operand_a, operand_b };

// One lane's record for the warp instruction.
struct WgmmaRecord {
  Lane* lane;
  u32 site;
  const WgmmaForm& form;
  u32* accumulators;
  const u32* a_registers;  // Null if A is in shared memory.
  u64 descriptors[2];
  bool accumulates;  // The instruction computes A * B + D, and not only A * B.
};

// The fields of a shared memory matrix descriptor, in bytes.
struct MatrixDescriptor {
  u32 start;
  u32 leading_offset;
  u32 stride_offset;
  u32 base_offset;
  u32 swizzle_bytes;

  explicit MatrixDescriptor(u64 bits) {
    const auto address_field = [bits](int shift) { return ((bits >> shift) & 0x3fff) * 16; };
    const u32 swizzle_mode = bits >> 62;
    start = address_field(0);
    leading_offset = address_field(16);
    stride_offset = address_field(32);
    base_offset = ((bits >> 49) & 7) * 128;
    swizzle_bytes = swizzle_mode ? 256 >> swizzle_mode : 0;
  }
};

bool is_fp8(WgmmaType type) { return type == WgmmaType::e4m3 || type == WgmmaType::e5m2; }

bool is_integer(WgmmaType type) { return type == WgmmaType::s8 || type == WgmmaType::u8; }

bool marks_undefined_sums(const Lane& lane, const WgmmaForm& form) {
  const bool has_f32_sums = !is_integer(form.types[operand_a]) && !form.accumulates_in_f16;
  return has_f32_sums && lane.cluster->launch->tracks_values;
}

u32 element_bytes(WgmmaType type) {
  if (type == WgmmaType::tf32) return 4;
  if (is_integer(type) || is_fp8(type)) return 1;
  return 2;
}

KB_INLINE double decode_element(WgmmaType type, const u8* bytes) {
  switch (type) {
    case WgmmaType::f16:
      return decode<f16>(read_as<u16>(bytes));
    case WgmmaType::bf16:
      return bit_cast<float>(u32(read_as<u16>(bytes)) << 16);
    case WgmmaType::tf32:
      return bit_cast<float>(read_as<u32>(bytes) & ~0x1fffu);
    case WgmmaType::e4m3:
      return decode<e4m3>(*bytes);
    case WgmmaType::e5m2:
      return decode<e5m2>(*bytes);
    case WgmmaType::s8:
      return s8(*bytes);
    default:
      return *bytes;
  }
}

// While undefined values are tracked, an undefined element reads as all ones.
KB_INLINE void set_element(KVector& vector, u32 k, WgmmaType type, double sign, const u8* bytes) {
  const double value = decode_element(type, bytes);
  vector.values[k] = sign * value;
  if (k == 0) vector.has_all_ones = false;
  if (value == value) return;
  u8 common_bits = 0xff;
  for (u32 i = 0; i < element_bytes(type); ++i) common_bits &= bytes[i];
  vector.has_all_ones |= common_bits == 0xff;
}

// Sets the elements that 16 bytes hold. Outside a ragged tile they are all zeros, or all undefined.
void set_chunk(KVector& vector, u32 first_k, WgmmaType type, double sign, const u8* bytes) {
  const u32 size = element_bytes(type);
  const u32 count = 16 / size;
  const u128 bits = read_as<u128>(bytes);
  if (bits == 0 || ~bits == 0) {
    set_element(vector, first_k, type, sign, bytes);
    std::fill_n(vector.values + first_k + 1, count - 1, vector.values[first_k]);
    return;
  }
  for (u32 i = 0; i < count; ++i) set_element(vector, first_k + i, type, sign, bytes + i * size);
}

// Returns the first of the four warps of the lane's warpgroup.
Warp* warpgroup_of(Lane& lane, u32 site) {
  const u32 thread = &lane - lane.block->lanes;
  const u32 last_of_warpgroup = thread | 127;
  if (last_of_warpgroup >= lane.cluster->launch->block_threads)
    fault(lane, site, "executes WGMMA, which needs a whole warpgroup of 128 threads");
  return lane.warp - thread / 32 % 4;
}

u32 async_op_of_group(Lane& lane, u32 site, u32 group) {
  std::vector<u32>& ops = warpgroup_of(lane, site)->wgmma.async_ops;
  while (ops.size() <= group) ops.push_back(start_async_op(lane, {"a wgmma"}));
  return ops[group];
}

// Reads `count` rows of A, or columns of B, from number `first` on.
void read_shared_operand(const WgmmaRecord& record, WgmmaOperand operand, u32 first, u32 count,
                         KVector* vectors) {
  Lane& lane = *record.lane;
  const MatrixDescriptor matrix(record.descriptors[operand]);
  const bool is_swizzled = matrix.swizzle_bytes;
  const u32 row_pitch = std::max(matrix.swizzle_bytes, 16u);
  const WgmmaType type = record.form.types[operand];
  const u32 size = element_bytes(type);
  const double sign = record.form.signs[operand];
  const u32 op = async_op_of_group(lane, record.site, lane.warp->wgmma.committed_groups);
  const auto read_16_bytes = [&](u32 offset) {
    const u64 in_window =
        swizzled(matrix.start + offset - matrix.base_offset, matrix.swizzle_bytes) +
        matrix.base_offset;
    const u64 address = shared_base + lane.shared_window + in_window;
    return check_access(async_proxy_access(lane, record.site, address, 16, reads, op));
  };

  if (!record.form.is_transposed[operand]) {
    // The operand is K-major: each vector is two chunks of 16 bytes.
    const u32 chunk_step = is_swizzled ? 16 : matrix.leading_offset;
    for (u32 i = 0; i < count; ++i) {
      const u32 row = first + i;
      const u32 row_offset = row / 8 * matrix.stride_offset + row % 8 * row_pitch;
      for (u32 chunk = 0; chunk < 2; ++chunk) {
        const u8* data = read_16_bytes(row_offset + chunk * chunk_step);
        set_chunk(vectors[i], chunk * 16 / size, type, sign, data);
      }
    }
    return;
  }

  // The operand is MN-major, which needs a 16-bit type: each chunk has one k of eight vectors.
  const u32 mn_step = is_swizzled ? matrix.leading_offset : matrix.stride_offset;
  const u32 k_step = is_swizzled ? matrix.stride_offset : matrix.leading_offset;
  for (u32 i = 0; i < count; i += 8) {
    const u32 byte = 2 * (first + i);
    const u32 mn_offset = byte / row_pitch * mn_step + byte % row_pitch;
    for (u32 k = 0; k < 16; ++k) {
      const u8* data = read_16_bytes(mn_offset + k % 8 * row_pitch + k / 8 * k_step);
      for (u32 j = 0; j < 8; ++j) set_element(vectors[i + j], k, type, sign, data + 2 * j);
    }
  }
}

// Copies one lane's fragment of A into the warp's 16 rows.
void read_register_fragment(const WgmmaRecord& record, const WgmmaForm& form, u32 laneid,
                            KVector* rows) {
  const WgmmaType type = form.types[operand_a];
  const u32 size = element_bytes(type);
  for (u32 r = 0; r < 4; ++r) {
    const u8* bytes = reinterpret_cast<const u8*>(record.a_registers + r);
    KVector& row = rows[laneid / 4 + r % 2 * 8];
    const u32 first_k = (r / 2 * 16 + laneid % 4 * 4) / size;
    for (u32 i = 0; i < 4 / size; ++i)
      set_element(row, first_k + i, type, form.signs[operand_a], bytes + i * size);
  }
}

int min_exponent_of(WgmmaType type) {
  if (type == WgmmaType::e4m3) return e4m3::format.min_exponent();
  if (type == WgmmaType::e5m2) return e5m2::format.min_exponent();
  if (type == WgmmaType::f16) return f16::format.min_exponent();
  return f32::format.min_exponent();  // bf16 and tf32 have the same exponents.
}

void classify_vectors(KVector* vectors, u32 count, WgmmaType type) {
  constexpr int exponent_of_zero = -1000;  // So a product with it is never the largest.
  const u32 k = k_bytes / element_bytes(type);
  const int min_exponent = min_exponent_of(type);
  for (KVector* vector = vectors; vector < vectors + count; ++vector) {
    bool is_zero = true;
    bool is_finite = true;
    for (u32 i = 0; i < k; ++i) {
      const bool is_nonzero = bit_cast<u64>(vector->values[i]) << 1;
      const int exponent = aligned_exponent(vector->values[i], min_exponent);
      is_zero &= !is_nonzero;
      is_finite &= exponent < 1024;
      vector->exponents[i] = is_nonzero ? exponent : exponent_of_zero;
    }
    vector->is_zero = is_zero;
    vector->is_finite = is_finite;
  }
}

// Computes kb_tensor_dot for finite operands. A GEMM spends most of its time here, so this takes
// each vector's exponents ready made, and has loops that the compiler can vectorise: their length
// is a constant, and their integers are narrow.
template <int K>
double finite_dot(const KVector& a, const KVector& b, double c, const TensorAlignment& alignment) {
  s16 max_exponent = aligned_exponent_of_c(c, alignment);
  for (int k = 0; k < K; ++k)
    max_exponent = std::max<s16>(max_exponent, a.exponents[k] + b.exponents[k]);
  return aligned_sum<s32>(a.values, b.values, K, c, max_exponent, alignment.kept_bits);
}

KB_INLINE double tensor_dot(const KVector& a, const KVector& b, u32 k, double c,
                            const TensorAlignment& alignment) {
  if (a.is_finite && b.is_finite && std::isfinite(c)) {
    if (k == 16) return finite_dot<16>(a, b, c, alignment);
    if (k == 32) return finite_dot<32>(a, b, c, alignment);
  }
  return kb_tensor_dot(a.values, b.values, k, c, alignment);
}

// For fp8, Hopper keeps only 13 bits of the aligned terms, and cuts an f32 result to 13 bits again.
double fp8_dot(const WgmmaForm& form, const KVector& a, const KVector& b, double c) {
  const TensorAlignment alignment{
      {min_exponent_of(form.types[operand_a]), min_exponent_of(form.types[operand_b]),
       (form.accumulates_in_f16 ? f16::format : f32::format).min_exponent()},
      fp8_sum_bits};
  const double sum = tensor_dot(a, b, k_bytes, c, alignment);
  // An f16 result that rounds to zero is +0.
  if (form.accumulates_in_f16) return std::fabs(sum) <= 0x1p-25 ? 0 : sum;
  return bit_cast<double>(bit_cast<u64>(sum) & (~0ull << (52 - fp8_sum_bits)));
}

// Returns whether a lane's rows of A and its accumulators are all zeros.
bool is_zero_fragment(const WgmmaRecord& record, const WgmmaForm& form, u32 laneid,
                      const KVector* a) {
  if (!a[laneid / 4].is_zero || !a[laneid / 4 + 8].is_zero) return false;
  const u32 registers = form.n / (form.accumulates_in_f16 ? 4 : 2);
  u64 bits = 0;
  for (u32 i = 0; i < registers; i += 2) bits |= read_as<u64>(record.accumulators + i);
  return bits == 0;
}

// Computes one lane's fragment of D.
void multiply_fragment(const WgmmaRecord& record, const WgmmaForm form, u32 laneid,
                       const KVector* a, const KVector* b) {
  const WgmmaType type = form.types[operand_a];
  const u32 k = k_bytes / element_bytes(type);
  const TensorAlignment alignment = alignment_for(min_exponent_of(type));
  const bool marks_undefined = marks_undefined_sums(*record.lane, form);
  u32* d = record.accumulators;
  const KVector* const rows = a + laneid / 4;
  const KVector* const columns = b + laneid % 4 * 2;
  // An undefined sum is all ones too, which tells it from a NaN that the data has caused.
  if (marks_undefined && rows[0].has_all_ones && rows[8].has_all_ones) {
    std::memset(d, 0xff, form.n / 2 * sizeof *d);
    return;
  }
  for (u32 i = 0; i < form.n / 2; ++i) {
    const KVector& row = rows[i / 2 % 2 * 8];
    const KVector& column = columns[i / 4 * 8 + i % 2];
    if (marks_undefined &&
        (row.has_all_ones || column.has_all_ones || (record.accumulates && d[i] == ~0u))) {
      d[i] = ~0u;
      continue;
    }
    // Most of a ragged tile is zeros, so skipping those saves much time.
    const bool is_zero = (row.is_zero && column.is_finite) || (column.is_zero && row.is_finite);
    if (is_zero && !d[form.accumulates_in_f16 ? i / 2 : i]) continue;
    const auto dot_plus = [&](double c) {
      if (is_fp8(type)) return fp8_dot(form, row, column, c);
      return is_zero ? c + 0.0 : tensor_dot(row, column, k, c, alignment);
    };
    if (is_integer(type)) {
      s64 total = record.accumulates ? s32(d[i]) : 0;
      for (u32 j = 0; j < k; ++j) total += s64(row.values[j] * column.values[j]);
      d[i] = form.saturates ? std::clamp<s64>(total, INT32_MIN, INT32_MAX) : total;
    } else if (form.accumulates_in_f16) {
      u8* element = reinterpret_cast<u8*>(d) + 2 * i;
      const double c = record.accumulates ? decode_element(WgmmaType::f16, element) : 0;
      write_as<u16>(element, round_f16_sum(dot_plus(c)));
    } else {
      const double c = record.accumulates ? bit_cast<float>(d[i]) : 0;
      d[i] = round_f32_sum(dot_plus(c));
    }
  }
}

// The WarpOperation of wgmma.mma_async.
void execute_wgmma(void* const* records, u32) {
  const WgmmaRecord& first = record_of<WgmmaRecord>(records, 0);
  const WgmmaForm& form = first.form;
  for (u32 laneid = 1; laneid < 32; ++laneid) {
    const WgmmaRecord& record = record_of<WgmmaRecord>(records, laneid);
    if (std::memcmp(record.descriptors, first.descriptors, sizeof first.descriptors))
      fault(*record.lane, first.site,
            "gives WGMMA matrix descriptors that differ from those of its warp's lane 0");
  }
  Warp* warp = first.lane->warp;
  Warp* warpgroup = warpgroup_of(*first.lane, first.site);

  KVector a[16];
  if (first.a_registers) {
    for (u32 laneid = 0; laneid < 32; ++laneid)
      read_register_fragment(record_of<WgmmaRecord>(records, laneid), form, laneid, a);
  } else {
    read_shared_operand(first, operand_a, 16 * (warp - warpgroup), 16, a);
  }
  classify_vectors(a, 16, form.types[operand_a]);

  // The first warp to get here reads B for all four.
  const auto [entry, is_new] = warpgroup->wgmma.b_operands.try_emplace(warp->wgmma.issued++);
  SharedOperand& b = entry->second;
  if (is_new) {
    b.columns.resize(form.n);
    read_shared_operand(first, operand_b, 0, form.n, b.columns.data());
    classify_vectors(b.columns.data(), form.n, form.types[operand_b]);
  }
  if (b.columns.size() != form.n)
    fault(*first.lane, first.site,
          "executes a WGMMA whose shape differs from that in the rest of its warpgroup");

  const bool is_b_finite = std::all_of(b.columns.begin(), b.columns.end(),
                                       [](const KVector& column) { return column.is_finite; });
  for (u32 laneid = 0; laneid < 32; ++laneid) {
    const WgmmaRecord& record = record_of<WgmmaRecord>(records, laneid);
    if (is_b_finite && is_zero_fragment(record, form, laneid, a)) continue;
    multiply_fragment(record, form, laneid, a, b.columns.data());
  }
  if (++b.uses == 4) warpgroup->wgmma.b_operands.erase(entry);
}

// The WarpOperation of wgmma.commit_group. Each lane's record is its warp.
void commit_wgmma_group(void* const* records, u32) {
  ++record_of<Warp>(records, 0).wgmma.committed_groups;
}

bool have_all_committed(const Warp* warpgroup, u32 group) {
  return std::all_of(warpgroup, warpgroup + 4,
                     [group](const Warp& warp) { return warp.wgmma.committed_groups > group; });
}

}  // namespace

void kb_wgmma(Thread& thread, u32 site, const WgmmaForm& form, u32* accumulators,
              const u32* a_registers, u64 a_descriptor, u64 b_descriptor, bool accumulates) {
  Lane& lane = lane_of(thread);
  WgmmaRecord record{
      &lane, site, form, accumulators, a_registers, {a_descriptor, b_descriptor}, accumulates};
  const bool has_marks = marks_undefined_sums(lane, form);
  if (has_marks) mark_undefined_sums(lane, accumulators, form.n / 2);
  kb_warp_sync(thread, site, full_mask, WarpSync::whole_warp, execute_wgmma, &record);
  if (has_marks) taint_marked_sums(lane, accumulators, form.n / 2);
}

void kb_wgmma_hazard(Thread& thread, u32 site, const char* what, bool is_warning) {
  if (is_warning)
    warn(lane_of(thread), Finding::race, site, what);
  else
    report(lane_of(thread), Finding::race, site, what);
}

void kb_wgmma_commit(Thread& thread, u32 site) {
  Lane& lane = lane_of(thread);
  Warp* warpgroup = warpgroup_of(lane, site);
  kb_warp_sync(thread, site, full_mask, WarpSync::whole_warp, commit_wgmma_group, lane.warp);
  if (lane.laneid != 0) return;
  for (Warp* warp = warpgroup; warp < warpgroup + 4; ++warp) {
    if (!warp->wgmma.is_waiting) continue;
    warp->wgmma.is_waiting = false;
    wake(warp->lanes[0]);
  }
}

// A group belongs to the whole warpgroup, so it cannot complete before all four warps have
// committed it. Lane 0 waits for that, and the other lanes wait for lane 0.
void kb_wgmma_wait(Thread& thread, u32 site, u32 pending_groups) {
  Lane& lane = lane_of(thread);
  const Warp* warpgroup = warpgroup_of(lane, site);
  if (lane.laneid == 0) {
    WgmmaState& state = lane.warp->wgmma;
    for (; state.awaited_groups + pending_groups < state.committed_groups; ++state.awaited_groups) {
      while (!have_all_committed(warpgroup, state.awaited_groups)) {
        state.is_waiting = true;
        suspend(lane, site, LaneState::at_barrier);
      }
      record_wait(lane, async_op_of_group(lane, site, state.awaited_groups));
    }
  }
  kb_warp_sync(thread, site, full_mask, WarpSync::whole_warp, nullptr, nullptr);
}
