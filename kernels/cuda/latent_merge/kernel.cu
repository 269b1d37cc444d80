// Merges the splits of more latent rows than merge/kernel.cu holds at once, with the same bits as
// its single way.
//
// Most such rows have two or three splits, too few loads for a thread to cover the trip to L2. So
// a block takes four heads of a token together. A token with more splits is divided into two or
// four parts, which go to different blocks.
#include "cuda/latent_merge/config.cuh"

namespace latent_merge {

using merge::kBatch;
using merge::Splits;

DEVICE int parts_of(const Args& args, Splits splits) {
  const int loads = (splits.end - splits.base(args, kBatch)) * kRuns;
  return loads <= kMostLoads ? 1 : loads <= 2 * kMostLoads ? 2 : 4;
}

// kParts warps share each row.
template <int kParts>
DEVICE void merge_part(const Args& args, int token, int part, Splits splits) {
  constexpr int kOwnRuns = kRuns / kParts;
  constexpr int kCount = kOwnRuns == 1 ? kBatch : kMostLoads / kOwnRuns;
  const int warp = threadIdx.x / kLanes;
  const int head = blockIdx.x * kHeads + (part * kHeads + warp) / kParts;
  if (head >= args.q_heads) return;
  const int first_dim = warp % kParts * kOwnRuns * kRunDims + 4 * lane_id();
  const int request = divide_small(token, args.batch_tokens);
  const Row row = {token, head, request, token - request * args.batch_tokens};
  const RowExtras extras(args, head, 0);
  const i64 step = i64{args.split_slots} * args.q_heads;

  merge::State states[kOwnRuns];
  int base = splits.base(args, kBatch);
  NO_UNROLL do {
    const i64 index = partial_index(args, row, base);
    const float *lse = Scratch::lse(args, index), *out = Scratch::out(args, index) + first_dim;
    const auto is_live = [=](int i) { return base + i >= splits.first && base + i < splits.end; };
    merge::Batch<kCount> batches[kOwnRuns] = {};
    UNROLL for (int i = 0; i < kCount; ++i, lse += step, out += step * (kRuns * kRunDims)) {
      if (!is_live(i)) continue;
      UNROLL for (int run = 0; run < kOwnRuns; ++run) {
        batches[run].outs[i] = load_global<float4>(out + run * kRunDims);
      }
      batches[0].lses[i] = load_global(lse);
    }
    __syncwarp();  // or the assembler moves each load down to its use
    UNROLL for (int run = 0; run < kOwnRuns; ++run) {
      UNROLL for (int i = 0; i < kCount; ++i) batches[run].lses[i] = batches[0].lses[i];
      states[run].add(batches[run], is_live);
    }
  }
  while (kCount == kBatch && (base += kBatch) < splits.end);

  const Normaliser normaliser(states[0].running_max, states[0].sum);
  RowWriter::final(args, RowPlace::final(args, row), extras, normaliser.lse2, first_dim == 0)
      .write([&](auto store) {
        UNROLL for (int run = 0; run < kOwnRuns; ++run) {
          store(first_dim + run * kRunDims, scaled(states[run].out, normaliser.factor));
        }
      });
}

}  // namespace latent_merge

KERNEL(args) {
  using namespace latent_merge;
  const int tokens = args.token_end - args.token_begin;
  wait_for_predecessor();
  let_successor_launch();
  // The items are the first parts of all tokens, then the second, and so on. Few of them exist, so
  // each lane looks at another.
  // Empty items follow each part's, so that the parts of a token go to blocks far apart.
  const u32 pitch = tokens + (gridDim.y - tokens % gridDim.y + gridDim.y / kRuns) % gridDim.y;
  NO_UNROLL for (u32 base = blockIdx.y; base < kRuns * pitch; base += kLanes * gridDim.y) {
    const u32 item = base + lane_id() * gridDim.y;
    const int part = item / pitch, place = item - part * pitch;
    const int token = args.token_begin + min(place, tokens - 1);
    const Splits own = Splits::of(args, OwnedTokens(args), token);
    const bool merges = place < tokens && own.end - own.first != 1;
    u32 lanes = __ballot_sync(kAllLanes, merges && part < parts_of(args, own));
    NO_UNROLL for (; lanes; lanes &= lanes - 1) {
      const auto chosen = [&](int value) {
        return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1);
      };
      const Splits splits = {chosen(own.first), chosen(own.end)};
      const int parts = parts_of(args, splits), its_token = chosen(token), its_part = chosen(part);
      parts == 1   ? merge_part<1>(args, its_token, its_part, splits)
      : parts == 2 ? merge_part<2>(args, its_token, its_part, splits)
                   : merge_part<4>(args, its_token, its_part, splits);
    }
  }
}
