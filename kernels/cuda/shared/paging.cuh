// Finds a key of a paged cache.
//
// Loads return in order, so a table entry that is asked for behind a tile's copies arrives only
// with them. Main loops therefore copy entries to shared memory, a whole ring ahead of their use.
#pragma once

#include "cuda/shared/schedule.cuh"

constexpr int kNoPage = -1;

DEVICE unsigned place_in_page(const Args& args, int position) {
  return position - page_of(position, args.page_magic, args.page_shift) * args.page_size;
}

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
    int page = wants(position) ? request_ : kNoPage;
    if (wants(position) && args.block_table)
      page = *reinterpret_cast<const int*>(entry(args, position));
    return page;
  }

  // The upper half of an int64 id. A page within the cache has 0 there.
  DEVICE bool has_high_word(const Args& args, int position) const {
    return args.flags & kBlockTableInt64 && wants(position);
  }

  DEVICE int look_up_high_word(const Args& args, int position) const {
    return has_high_word(args, position) ? reinterpret_cast<const int*>(entry(args, position))[1]
                                         : 0;
  }

  // `position` is key `i` of a run. Each of the run's pages is copied once, by its first key.
  DEVICE void copy_entry(const Args& args, int position, int i, int* slots, int word = 0) const {
    const unsigned within = place_in_page(args, position);
    if (wants(position) && args.block_table && (i == 0 || within == 0 || position == begin_))
      copy_async<4>(shared_address(slots + slot_of(args, position, i)),
                    entry(args, position) + 4 * word, true);
  }

  // The page id of a position, once the whole run's copy_entry() has landed.
  DEVICE int copied_page(const Args& args, int position, int i, const int* slots) const {
    return !wants(position)   ? kNoPage
           : args.block_table ? slots[slot_of(args, position, i)]
                              : request_;
  }

 private:
  DEVICE static int slot_of(const Args& args, int position, int i) {
    return page_of(position, args.page_magic, args.page_shift) -
           page_of(position - i, args.page_magic, args.page_shift);
  }

  DEVICE bool wants(int position) const { return static_cast<unsigned>(position - begin_) < keys_; }

  DEVICE const char* entry(const Args& args, int position) const {
    return index_address(entries_, page_of(position, args.page_magic, args.page_shift),
                         args.flags & kBlockTableInt64);
  }

  const char* entries_;
  int request_, begin_;
  unsigned keys_;
};

// Strides are in bytes.
DEVICE Source locate_key(const Args& args, const char* cache, uint64_t page_stride,
                         uint64_t token_stride, unsigned page, int position) {
  const unsigned within = place_in_page(args, position);
  return {cache + page * page_stride + within * token_stride, page < args.pages};
}
