// Adds up the outputs of each split's tiles, where latent_mma/kernel.cu has spread them over its
// blocks.
//
// A block holds one row, and a thread four of its dims.
#include "cuda/fold/arithmetic.cuh"
#include "cuda/fold/config.cuh"
#include "cuda/fold/spread.cuh"

namespace fold {

// The outputs of a split's tiles for one row: those of main, then those of extra.
class TileOutputs {
 public:
  DEVICE TileOutputs(const Args& args, const SpreadSplit& spread, int row)
      : first_(opaque(TileOutput::of(args, spread.place + spread.split.first_tile, row))),
        main_tiles_(spread.split.main_tiles),
        tiles_(spread.split.tiles()),
        pitch_(TileOutput::rows(args)),
        skipped_(spread.skipped()) {}

  DEVICE float4 add_up(int dim, OutputFold& folded) const {
    float4 out = {};
#pragma unroll 1
    for (int base = 0; base < tiles_; base += kInFlight) {
      float2 ends[kInFlight];
      float4 outs[kInFlight];
      for_each_tile(base, [&](int i, int tile) {
        tile = min(tile, tiles_ - 1);
        const TileOutput& result = first_[(tile + (tile < main_tiles_ ? 0 : skipped_)) * pitch_];
        ends[i] = load_global<float2>(&result.max_and_sum.x);
        outs[i] = load_global<float4>(result.sums + dim);
      });
      __syncwarp();  // or the assembler moves each load down to its use
      for_each_tile(base, [&](int i, int tile) {
        OutputFold with_tile = folded;
        const auto weights = with_tile.add(ends[i]);
        if (tile >= tiles_) return;
        folded = with_tile;
        out = {weights.apply(out.x, outs[i].x), weights.apply(out.y, outs[i].y),
               weights.apply(out.z, outs[i].z), weights.apply(out.w, outs[i].w)};
      });
    }
    return out;
  }

 private:
  // A few at a time without a branch, so that their latencies overlap.
  template <class Visit>
  DEVICE void for_each_tile(int base, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i % kAtOnce == 0 && base + i >= tiles_) break;
      visit(i, base + i);
    }
  }

  const TileOutput* first_;
  int main_tiles_, tiles_;
  unsigned pitch_, skipped_;
};

}  // namespace fold

KERNEL(args) {
  using namespace fold;
  const int dim = threadIdx.x * 4;
  let_successor_launch_early(args);
  for_each_spread_split<kSparse>(args, [&](const SpreadSplit& spread) {
    if (blockIdx.x >= spread.request.q_len * args.group) return;
    const Row row = RowTile(0, blockIdx.x).row(args, spread.request, 0);
    const TileOutputs tiles(args, spread, blockIdx.x);
    RowPlace place = RowOutlet::place_of(args, spread.split, row);
    place.out = opaque(place.out), place.lse = opaque(place.lse);
    wait_here_for_predecessor(args.batch);
    let_successor_launch();

    const RowOutlet outlet = {place, {args, row.head, 0}};
    OutputFold folded;
    const float4 out = tiles.add_up(dim, folded);
    const Normaliser normaliser(folded.running_max, folded.sum);
    outlet.writer(args, spread.split, normaliser.lse2, dim == 0).write([&](auto store) {
      store(dim, scaled(out, normaliser.factor));
    });
  });
}
