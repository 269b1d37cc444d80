// Finds the keys of `mla_decode` and `sparse_decode`, and describes their bytes.
#pragma once

#include "paging.cuh"

enum class Format { kPlain, kV4, kV32 };

constexpr Format kFormat = Format::XSPLIT_FORMAT;
constexpr Element kWide = Element::XSPLIT_WIDE;  // of q, and of the dims that are not fp8
constexpr bool kSparse = XSPLIT_SPARSE;
constexpr int kKeyDims = XSPLIT_DIMS;
constexpr int kValueDims = 512;

// A token's record: kFp8Dims bytes, then for "v32" four multipliers, then the 16-bit dims.
constexpr int kFp8Dims = kFormat == Format::kV4 ? 448 : kFormat == Format::kV32 ? 512 : 0;
constexpr int kWideOffset = kFp8Dims + (kFormat == Format::kV32 ? 16 : 0);
constexpr int kRecordBytes = kWideOffset + 2 * (kKeyDims - kFp8Dims);
constexpr int kV4ScaleBytes = 8;
static_assert(kFormat == Format::kPlain || (kSparse && kWide == Element::kBfloat16));

DEVICE constexpr int record_offset(int dim) {
  return dim < kFp8Dims ? dim : kWideOffset + 2 * (dim - kFp8Dims);
}

// The factor of a "v4" exponent byte. Byte 0 is a subnormal.
DEVICE float power_of_two(uint32_t exponent) { return __uint_as_float(max(exponent << 23, 1u << 22)); }

struct LatentKey {
  const char* record;  // null for a key that is skipped
  const char* scales;
};

// The tiles of a split, as steps: those of the main cache, then those of the extra one.
class LatentKeys {
 public:
  DEVICE LatentKeys(const Args& args, const Request& request, const Split& split)
      : args_(args), request_(request), split_(split) {}

  DEVICE bool in_extra(int step) const { return kSparse && step >= split_.main_tiles; }
  DEVICE bool is_fnuz(int step) const {
    return args_.flags & (in_extra(step) ? kExtraFnuz : kMainFnuz);
  }

  DEVICE int first_key(int step) const {
    return kTile * (step + (in_extra(step) ? split_.first_extra_tile - split_.main_tiles
                                           : split_.first_tile));
  }

  // Starts reading the page id or the slot of key `i` of a step.
  DEVICE Index look_up(int step, int i) const {
    const int key = first_key(step) + i;
    const bool extra = in_extra(step);
    const bool wanted = step < split_.tiles() && key < (extra ? request_.extra : request_.end);
    if constexpr (!kSparse) return look_up_page(args_, request_, key, wanted);
    if (!wanted) return {};
    return Index::load(extra ? args_.extra_indices : args_.main_indices,
                       (extra ? request_.extra_origin : request_.origin) + key, is_int64(extra));
  }

  DEVICE LatentKey locate(int step, int i, Index found) const {
    if constexpr (!kSparse) {
      return {key_address(args_, args_.k, 2 * args_.k_page_stride, 2 * args_.k_token_stride, found,
                          first_key(step) + i)};
    }
    const Args& a = args_;
    const bool extra = in_extra(step);
    const unsigned page_size = extra ? a.extra_page_size : a.page_size;
    const uint64_t slot = found.value(is_int64(extra));
    if (slot >= (extra ? a.extra_pages : a.pages) * page_size) return {};
    const unsigned page = page_of(slot, extra ? a.extra_page_magic : a.page_magic,
                                  extra ? a.extra_page_shift : a.page_shift);
    const unsigned within = static_cast<unsigned>(slot) - page * page_size;
    constexpr int kUnit = kFormat == Format::kPlain ? 2 : 1;
    const char* base =
        (extra ? a.extra : a.k) + page * (extra ? a.extra_page_stride : a.k_page_stride) * kUnit;
    if constexpr (kFormat == Format::kV4) {
      return {base + uint64_t{within} * kRecordBytes,
              base + uint64_t{page_size} * kRecordBytes + uint64_t{within} * kV4ScaleBytes};
    }
    const char* record = base + within * (extra ? a.extra_token_stride : a.k_token_stride) * kUnit;
    return {record, record + kFp8Dims};
  }

 private:
  DEVICE bool is_int64(bool extra) const {
    return args_.flags & (extra ? kExtraIndicesInt64 : kMainIndicesInt64);
  }

  const Args& args_;
  const Request& request_;
  const Split& split_;
};

// How many of a request's keys a row of `mla_decode` sees.
DEVICE int visible_keys(const Args& args, const Request& request, const Row& row) {
  const int later_queries = request.first_token + request.q_len - 1 - row.token;
  return request.end - (args.flags & kCausal ? later_queries : 0);
}
