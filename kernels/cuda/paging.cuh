// Finds a key of a paged cache, in two steps so that the table is read ahead of its use.
#pragma once

#include "schedule.cuh"

constexpr int kNoPage = -1;

// The pages of one split's keys.
class PageTable {
 public:
  DEVICE PageTable(const Args& args, const Request& request, const Split& split)
      : request_(request.index), begin_(request.begin) {
    int end = min(request.end, (split.first_tile + split.main_tiles) * kTile);
    long long origin = request.index * args.table_stride;
    if (args.page_indptr) {
      // A row of a 2-D table is bounded by max_keys; here the origin is the caller's word.
      origin = load_clamped(args.page_indptr, request.index, args.flags & kPageIndptrInt64,
                            args.table_width);
      end = min((args.table_width - origin) * args.page_size, static_cast<long long>(end));
    }
    keys_ = max(end - begin_, 0);
    entries_ = args.block_table + origin * (args.flags & kBlockTableInt64 ? 8 : 4);
  }

  // Starts reading the page id of a position.
  DEVICE int look_up(const Args& args, int position) const {
    const bool wanted = static_cast<unsigned>(position - begin_) < keys_;
    int page = wanted ? request_ : kNoPage;
    if (wanted && args.block_table) {
      page = load_index(entries_, page_of(position, args.page_magic, args.page_shift),
                        args.flags & kBlockTableInt64);
    }
    return page;
  }

 private:
  const char* entries_;
  int request_, begin_;
  unsigned keys_;
};

// Strides are in bytes.
DEVICE Source locate_key(const Args& args, const char* cache, uint64_t page_stride,
                         uint64_t token_stride, unsigned page, int position) {
  const unsigned within = position - page_of(position, args.page_magic, args.page_shift) * args.page_size;
  return {cache + page * page_stride + within * token_stride, page < args.pages};
}
