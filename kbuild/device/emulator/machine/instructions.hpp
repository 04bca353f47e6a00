// The header that a translated kernel includes: every instruction that is compiled into it.
#pragma once

#include "floating.hpp"
#include "hopper.hpp"
#include "integer.hpp"
#include "mma.hpp"
#include "warp.hpp"
#include "wmma.hpp"
