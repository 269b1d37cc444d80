// The constants of one variant of decode_wgmma/kernel.cu.
#pragma once

#include "cuda/ptx/sm90a.cuh"
#include "cuda/shared/schedule.cuh"
#include "cuda/shared/tiles.cuh"

namespace decode_wgmma {

constexpr Element kCache = Element::XSPLIT_CACHE;
constexpr int kKeyDims = XSPLIT_KEY_DIMS, kValueDims = XSPLIT_VALUE_DIMS;
constexpr int kStages = XSPLIT_STAGES;  // tiles of the cache that shared memory holds

constexpr bool kFp8 = is_fp8(kCache);
constexpr Element kProduct = kFp8 ? Element::kFloat16 : kCache;
constexpr int kElementBytes = kFp8 ? 1 : 2;

// Two warpgroups may share the same 64 rows. Where memory brings tiles faster than one can attend,
// a pair takes the even and the odd tiles. Otherwise a relay takes whole splits in turn, so that
// one warpgroup writes its rows while the other attends.
enum class Sharing { kNone, kPair, kRelay };
constexpr Sharing kSharing = Sharing::XSPLIT_SHARING;
constexpr bool kPaired = kSharing == Sharing::kPair, kRelays = kSharing == Sharing::kRelay;

// A tile's values are added during the softmax of the next, which keeps its stage for longer. A
// pair has stages to spare for that only at width 64. There it is also needed: if the two products
// have one shape and never run together, ptxas 13.0 puts the weights in the queries' registers.
constexpr bool kAddsLate = !kPaired || kValueDims == 64;

// The block's warpgroups: one that loads, one that widens fp8, and those that hold rows.
constexpr int kGroupWarps = 4, kGroupThreads = 128, kGroupRows = 64;
constexpr int kFirstRowGroup = kFp8 ? 2 : 1,
              kRowGroups = kPaired || kRelays ? 2 : kRows / kGroupRows;
constexpr int kGroups = kFirstRowGroup + kRowGroups;
// The warps that take part in each split, and in each tile.
constexpr int kSplitWarps = (kRelays ? 1 : kRowGroups) * kGroupWarps;
constexpr int kTileWarps = kRows / 16;
constexpr int kCopyWarps = 2;

// With more than two warpgroups, an equal share of the registers is too small for the rows.
constexpr bool kDealsRegisters = kGroups > 2;
constexpr int kLoaderRegisters = 88, kWidenerRegisters = 56;
constexpr int kRowRegisters = kGroups == 4 ? 184 : 208;

// The widest output leaves no registers for the queries.
constexpr bool kHoldsQueries = kValueDims <= 128;

static_assert(kThreads == kGroups * kGroupThreads && kRows % kGroupRows == 0);
static_assert(kSharing == Sharing::kNone || (kRows == kGroupRows && kHoldsQueries));
static_assert(kKeyDims % 64 == 0 && kValueDims % 64 == 0 && kTile == (kHoldsQueries ? 64 : 32));
static_assert(kLoaderRegisters + kFp8 * kWidenerRegisters + kRowGroups * kRowRegisters <=
              512 / kGroups / 8 * 8 * kGroups);

}  // namespace decode_wgmma
