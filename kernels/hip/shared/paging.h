// Finds a key of a paged cache, in two steps so that the table is read ahead of its use.
#pragma once

#include "hip/shared/schedule.h"

// A key's place in a cache. One that is not present is never read, and counts as zeros.
struct Place {
  u32 page, within;
  bool present;
};

// An int32 or int64 page id or slot. Nothing waits for its load until it is read.
struct Entry {
  u32 low, high;

  // Zero where it is not `listed`.
  DEVICE static Entry start(const char* address, bool listed, bool int64) {
    return {load<u32>(or_zeros(listed, address)),
            load<u32>(or_zeros(listed && int64, address + 4))};
  }

  DEVICE bool below(u32 limit) const { return high == 0 && low < limit; }
};

// Bytes that a cache holds for each key.
struct Plane {
  const char* origin;
  u64 page_stride, token_stride;

  DEVICE const char* at(const Place& place) const {
    return or_zeros(place.present, origin + place.page * page_stride + place.within * token_stride);
  }
};

// How a cache divides into pages.
struct Paging {
  u32 pages, size, magic;
  int shift;

  DEVICE static Paging of(const Args& args, bool extra) {
    if (!extra) return {u32(args.pages), u32(args.page_size), args.page_magic, args.page_shift};
    return {u32(args.extra_pages), u32(args.extra_page_size), args.extra_page_magic,
            args.extra_page_shift};
  }

  DEVICE u32 page_of(u32 position) const { return u64{magic} * position >> shift; }
  DEVICE u32 within(u32 position) const { return position - page_of(position) * size; }
};

// The pages of one split's keys.
class PageTable {
 public:
  struct Lookup {
    Entry page;
    u32 within;
    bool wanted;
  };

  DEVICE PageTable(const Args& args, const Request& request, const Split& split)
      : paging_(Paging::of(args, false)),
        int64_(args.flags & kBlockTableInt64),
        begin_(request.begin),
        own_page_(args.block_table ? 0 : request.index) {
    int end = min(request.end, (split.first_tile + split.main_tiles) * kTile);
    i64 origin = request.index * args.table_stride;
    if (args.page_indptr) {
      // A row of a 2-D table is bounded by max_keys; here the origin is the caller's word.
      origin = load_clamped(args.page_indptr, request.index, args.flags & kPageIndptrInt64,
                            args.table_width);
      end = min<i64>((args.table_width - origin) * args.page_size, end);
    }
    keys_ = max(end - begin_, 0);
    listed_keys_ = args.block_table ? keys_ : 0;
    entries_ = index_address(args.block_table, origin, int64_);
  }

  // Starts reading the table's entry for a position. Nothing waits for it before `checked`.
  DEVICE Lookup look_up(u32 position) const {
    const char* entry = index_address(entries_, paging_.page_of(position), int64_);
    return {Entry::start(entry, position - begin_ < listed_keys_, int64_), paging_.within(position),
            position - begin_ < keys_};
  }

  // A page outside the cache hides its keys.
  DEVICE Place checked(const Lookup& lookup) const {
    const Entry page{lookup.page.low + own_page_, lookup.page.high};
    return {page.low, lookup.within, lookup.wanted && page.below(paging_.pages)};
  }

 private:
  Paging paging_;
  const char* entries_;
  bool int64_;
  int begin_, own_page_;  // without a table, every entry reads as zero
  u32 keys_, listed_keys_;
};
