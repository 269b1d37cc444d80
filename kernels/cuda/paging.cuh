// Finds a key of a paged cache, in two steps so that the table is read ahead of its use.
#pragma once

#include "schedule.cuh"

// Starts reading the page id of a position. A key that is not `wanted` gets none.
DEVICE Index look_up_page(const Args& args, const Request& request, int position, bool wanted) {
  if (!args.block_table) return wanted ? Index{request.index, 0} : Index{};
  const long long entry = request.origin + page_of(position, args.page_magic, args.page_shift);
  // A row of a 2-D table is bounded by max_keys; a flat table's origin is the caller's word.
  if (!wanted || (args.page_indptr && static_cast<uint64_t>(entry) >= args.table_width)) return {};
  return Index::load(args.block_table, entry, args.flags & kBlockTableInt64);
}

// Null if there is no such page. Strides are in bytes.
DEVICE const char* key_address(const Args& args, const char* cache, long long page_stride,
                               long long token_stride, Index page, int position) {
  const uint64_t id = page.value(args.flags & kBlockTableInt64);
  const unsigned within = position - page_of(position, args.page_magic, args.page_shift) * args.page_size;
  return id < args.pages ? cache + static_cast<unsigned>(id) * page_stride + within * token_stride
                         : nullptr;
}
