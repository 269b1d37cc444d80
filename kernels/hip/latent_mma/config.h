// What a variant of the latent kernel fixes at compile time.
#pragma once

#include "hip/shared/tiles.h"

namespace latent_mma {

constexpr Element kQuery = Element::XSPLIT_QUERY;  // and of everything that is multiplied
constexpr Format kFormat = Format::XSPLIT_FORMAT;
constexpr bool kSparse = XSPLIT_SPARSE;
constexpr int kKeyDims = XSPLIT_DIMS;
constexpr int kValueDims = 512;
static_assert(kFormat == Format::kPlain || (kSparse && kQuery == Element::kBfloat16));
static_assert(2 * kKeyDims <= kZeroBytes);

// A wave's slice is a quarter of the value dims, and a quarter of the dims that only keys have.
constexpr int kSliceDims = kValueDims / kWaves;
constexpr int kTailDims = (kKeyDims - kValueDims) / kWaves;

// Tiles on their way at once. With one block on a CU, or with a packed tile of 16 keys, one tile
// is too few bytes to cover the latency.
constexpr int kAhead = kTile == 16 && (kFormat != Format::kPlain || kRowGroups > 1) ? 2 : 1;

}  // namespace latent_mma
