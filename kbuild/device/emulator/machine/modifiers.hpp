// PTX's modifiers, as flags for the template parameter `M` of the instructions.
#pragma once

#include "abi.hpp"

// Each is named m_<modifier>. One that is 0 is the default, or is implied by another.
enum : u64 {
  // The low three bits hold a Rounding...
  m_rn = 0,
  m_rz = 1,
  m_rm = 2,
  m_rp = 3,
  m_rna = 4,
  // ...or the mode of prmt.
  m_f4e = 1,
  m_b4e = 2,
  m_rc8 = 3,
  m_ecl = 4,
  m_ecr = 5,
  m_rc16 = 6,

  m_ftz = 1 << 3,
  m_sat = 1 << 4,
  m_relu = 1 << 5,
  m_approx = 1 << 6,
  m_full = 0,
  m_NaN = 1 << 7,
  m_xorsign = 1 << 8,
  m_abs = 0,
  m_satfinite = 1 << 9,
  m_to_integer = 1 << 10,  // The four modifiers that round to an integral value share this flag.
  m_rni = m_to_integer,
  m_rzi = m_to_integer | m_rz,
  m_rmi = m_to_integer | m_rm,
  m_rpi = m_to_integer | m_rp,
  m_lo = 0,
  m_hi = 1 << 11,
  m_wide = 1 << 12,
  m_cc = 1 << 13,
  m_shiftamt = 1 << 14,
  m_l = 1 << 15,
  m_r = 0,
  m_clamp = 1 << 16,
  m_wrap = 0,
};
