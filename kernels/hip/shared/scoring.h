// What changes a score or hides a key. Scores are in base 2.
#pragma once

#include "hip/shared/tiles.h"

// `change` takes the row group, how far the key is from the lane's first, and the score.
template <int kGroups>
DEVICE void for_each_score(Scores<kGroups>& scores, auto change) {
  UNROLL for (int n = 0; n < kGroups; ++n) {
    UNROLL for (int i = 0; i < 4 * kKeyGroups; ++i) {
      scores[n][i / 4][i % 4] = change(n, i / 4 * 16 + i % 4, scores[n][i / 4][i % 4]);
    }
  }
}

template <int kGroups>
DEVICE void scale_scores(Scores<kGroups>& scores, float scale) {
  UNROLL for (int i = 0; i < kGroups * kKeyGroups; ++i) {
    scores[i / kKeyGroups][i % kKeyGroups] *= scale;
  }
}

template <int kGroups>
DEVICE void hide_absent(Scores<kGroups>& scores, const Presence& presence) {
  UNROLL for (int n = 0; n < kGroups; ++n) {
    UNROLL for (int i = 0; i < 4 * kKeyGroups; ++i) {
      if (!presence.of_own_key(i / 4, i % 4)) scores[n][i / 4][i % 4] = -kInfinity;
    }
  }
}

// Whether no query of a tree sees a key. It may then hold NaN, so it is never loaded.
DEVICE bool is_unused_draft(const Args& args, const Request& request, int key) {
  const int column = key - request.first_draft();
  const bool drafted = column >= 0 && key < request.end;
  const char* mask = args.draft_mask + request.index * args.mask_batch_stride +
                     request.earlier * args.mask_row_stride + column;
  u8 seen = !drafted;
  NO_UNROLL for (int query = 0; query < request.q_len; ++query, mask += args.mask_row_stride) {
    seen |= load<u8>(or_zeros(drafted, mask));
  }
  return !seen;
}

// Near 0 the form with exp2 loses its digits, and a large cap would magnify that.
DEVICE float tanh(float x) {
  const float square = x * x;
  const float series = fma(fma(fma(-17.0f / 315, square, 2.0f / 15), square, -1.0f / 3), square, 1);
  const float far = fma(-2, fast_reciprocal(fast_exp2(x * (2 * kLog2e)) + 1), 1);
  return square < 1.0f / 32 ? x * series : far;
}

template <int kGroups>
DEVICE void cap_scores(Scores<kGroups>& scores, float softcap) {
  const float inverse = fast_reciprocal(softcap) * kLn2;
  for_each_score(scores, [&](int, int, float s) { return tanh(s * inverse) * softcap * kLog2e; });
}

// The options that depend on a row's position.
template <Element kQuery, int kGroups>
class RowOptions {
 public:
  DEVICE void load(const Args& args, const Request& request, int n, const Row& row) {
    positions_[n] = request.position_of(row.token);
    slopes_[n] = 0;
    if (args.alibi_slopes) {
      slopes_[n] = kLog2e * load_float(args, args.alibi_slopes, row.head, kAlibiSlopesFloat32);
    }
  }

  DEVICE void add_alibi(Scores<kGroups>& scores, int first_key) const {
    for_each_distance(scores, first_key, [&](int n, int distance, float s) {
      return fma(-slopes_[n], __builtin_fabsf(float(distance)), s);
    });
  }

  DEVICE void add_bias(const Args& args, const Request& request, const RowTile& rows,
                       Scores<kGroups>& scores, int first_key) const {
    i64 origins[kGroups];
    UNROLL for (int n = 0; n < kGroups; ++n) {
      origins[n] =
          rows.row(args, request, opaque(own_row(n)))
              .offset(args.bias_batch_stride, args.bias_token_stride, args.bias_head_stride);
    }
    const auto add = [&]<class T>(T) {
      for_each_distance(scores, first_key, [&](int n, u32 distance, float s) {
        const char* bias = args.rel_bias + (origins[n] + distance) * sizeof(T);
        return fma(::load<T>(or_zeros(distance < u32(args.bias_extent), bias)), kLog2e, s);
      });
    };
    if (args.flags & kRelBiasFloat32) return add(0.0f);
    kQuery == Element::kBfloat16 ? add(__bf16{}) : add(_Float16{});
  }

  DEVICE void hide_by_distance(const Args& args, Scores<kGroups>& scores, int first_key) const {
    const int nearest = args.flags & kCausal ? 0 : -__INT_MAX__;
    const int window = args.window ? args.window : __INT_MAX__;
    for_each_distance(scores, first_key, [&](int, int distance, float s) {
      return distance >= nearest && distance < window ? s : -kInfinity;
    });
  }

  DEVICE void hide_by_tree(const Args& args, const Request& request, Scores<kGroups>& scores,
                           int first_key) const {
    const char* mask = args.draft_mask + request.index * args.mask_batch_stride;
    for_each_distance(scores, first_key, [&](int n, int distance, float s) {
      const u32 query = positions_[n] - request.first_draft(), column = query - distance;
      const bool drafted = column < u32(request.end - request.first_draft());
      const char* attends = mask + query * args.mask_row_stride + column;
      return ::load<u8>(or_zeros(drafted, attends)) || !drafted ? s : -kInfinity;
    });
  }

 private:
  // `change` takes the row group, the row's position less the key's, and the score.
  DEVICE void for_each_distance(Scores<kGroups>& scores, int first_key, auto change) const {
    int farthest[kGroups];
    UNROLL for (int n = 0; n < kGroups; ++n) {
      farthest[n] = opaque(positions_[n] - first_key - 4 * quarter());
    }
    for_each_score(scores, [&](int n, int i, float s) { return change(n, farthest[n] - i, s); });
  }

  int positions_[kGroups];
  float slopes_[kGroups];
};
