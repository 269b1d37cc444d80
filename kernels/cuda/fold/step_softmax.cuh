// What takes the place of RunningSoftmax where latent_wgmma/kernel.cu folds.
#pragma once

#include "cuda/fold/arithmetic.cuh"
#include "cuda/latent_wgmma/softmax.cuh"

namespace latent_wgmma {

// Each step has a maximum of its own, so its weights do not depend on the steps before it.
class FoldingSoftmax {
 public:
  // A spread step cannot know whether it counts, so it keeps its weights.
  DEVICE float move_maxima(const Scores& scores, bool spread) {
    const float highest = rounded(max_of_row(own_maxima(scores)));
    step_max_ = spread || fold_.counts(highest) ? highest : kInfinity;
    return fold_.move_to(highest);
  }

  // Passes the step's maximum and sum to `report`.
  DEVICE void weigh(const Scores& scores, uint32_t panel, unsigned thread, auto report) {
    const float added =
        sum_of_neighbours(store_weights(scores, of_both_rows(step_max_), panel, thread));
    fold_.sum += added;
    report(float2{step_max_, added});
  }

  DEVICE float2 max_and_sum() const { return {fold_.running_max, sum_of_row(fold_.sum)}; }

 private:
  // Most steps then have the same maximum, and need no rescale. float16 has no room for that.
  DEVICE static float rounded(float highest) {
    constexpr float kApart = 16;
    return kWide == Element::kFloat16 ? highest : rintf(highest / kApart) * kApart;
  }

  fold::WeightFold fold_;  // of own_row(lane % 2)
  float step_max_;
};

}  // namespace latent_wgmma
