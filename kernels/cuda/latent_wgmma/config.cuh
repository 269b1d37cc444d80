// The constants of one variant of the wgmma latent kernel.
#pragma once

#include "cuda/ptx/sm90a.cuh"
#include "cuda/shared/latent_config.cuh"

namespace latent_wgmma {

static_assert(kRows == 64 && kStep == 64 && kTileSteps == 1);

constexpr int kGroupThreads = 128;
constexpr int kValueThreads = 2 * kGroupThreads;
constexpr int kScorerBarrier = 1, kValueBarrier = 2;
constexpr bool kWidens = kFp8Dims > 0;
constexpr int kStages = 3;
constexpr int kValuePanels = kValueDims / 64, kPanels = kKeyDims / 64;
constexpr int kLastPanel = kValuePanels * kPanelBytes, kStageBytes = kLastPanel + kPanelBytes;

}  // namespace latent_wgmma
