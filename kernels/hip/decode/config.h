// What a variant of `decode` fixes at compile time.
#pragma once

#include "hip/isa/fp8.h"

namespace decode {

constexpr Element kQuery = Element::XSPLIT_QUERY;  // and of everything that is multiplied
constexpr Element kCache = Element::XSPLIT_CACHE;
constexpr int kDims = XSPLIT_DIMS;
constexpr int kElementBytes = is_fp8(kCache) ? 1 : 2;
static_assert(kDims % 64 == 0 && kDims * kElementBytes <= kZeroBytes);

}  // namespace decode
