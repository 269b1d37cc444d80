// The constants of a variant that reads latent keys: the part that its programs' configs share.
#pragma once

#include "common/softmax.h"

constexpr Format kFormat = Format::XSPLIT_FORMAT;
// Of the weights, and of the dims that are not fp8. It is q's too, unless all dims are fp8.
constexpr Element kWide = Element::XSPLIT_WIDE;
constexpr bool kBareFp8 = XSPLIT_BARE_FP8;  // every dim is e4m3fn, with no scales among them
constexpr bool kSparse = XSPLIT_SPARSE;
constexpr int kKeyDims = XSPLIT_DIMS;
constexpr int kValueDims = 512;
// A step is the keys that a block handles at once. Only a folding kernel's tile has several.
constexpr int kStep = XSPLIT_STEP, kTileSteps = kTile / kStep;
static_assert(kTileSteps == 1 || kFolds);

// A token's record: kFp8Dims bytes, then for "v32" four multipliers, then the 16-bit dims.
constexpr int kFp8Dims = kBareFp8 ? kKeyDims : kRecordOf<kFormat>.coded_dims;
// That of "v41" counts as ending before its scales.
constexpr int kWideOffset =
    kBareFp8 || kFormat == Format::kV41 ? kKeyDims : kRecordOf<kFormat>.tail_offset;
constexpr int kRecordBytes = kWideOffset + 2 * (kKeyDims - kFp8Dims);
constexpr int kStrideBytes = kFp8Dims ? 1 : 2;  // of one element of the cache's tensor
constexpr int kV4ScaleBytes = kRecordOf<Format::kV4>.scale_bytes;
static_assert(kFormat == Format::kPlain || (kSparse && kWide == Element::kBfloat16));

// The power of two by which weights are scaled, in the exponent: see kFloat16WeightScale.
constexpr int kWeightExponent = kWide == Element::kFloat16 ? 15 : 0;
static_assert(kWeightExponent == 0 || 1 << kWeightExponent == kFloat16WeightScale);

// A row's running max moves only when a score exceeds it by this much, so the output is seldom
// rescaled. float16 has less than one power of two left above 2^kWeightExponent.
constexpr float kSlack = kWide == Element::kFloat16 ? 0.875f : 6;

DEVICE float weight_of(float score, float running_max) {
  const float excess = score - running_max;
  return fast_exp2(kWeightExponent ? excess + kWeightExponent : excess);
}

// The score whose weight_of() is 1.
DEVICE float unit_score(float running_max) { return running_max - kWeightExponent; }
