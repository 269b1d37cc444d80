// A request's queries and keys, read from the live lengths, and its passes.
#pragma once

#include "common/prefixes.h"

// One index list of a sparse row.
struct List {
  i64 origin;
  int length;

  DEVICE static List load(int row, const char* lengths, bool lengths_int64, const char* indptr,
                          bool indptr_int64, i64 stride, int width, int most) {
    if (!indptr)
      return {row * stride, lengths ? load_clamped(lengths, row, lengths_int64, most) : most};
    const int begin = load_clamped(indptr, row, indptr_int64, width);
    return {begin, clamp(load_clamped(indptr, row + 1, indptr_int64, width) - begin, 0, most)};
  }
};

// A whole request, or one pass of it: a run of its queries, and the keys that those see.
struct Request {
  int index = 0, first_token = 0, q_len = 0;
  int begin = 0, end = 0;              // the keys that some query sees
  int extra = 0;                       // the length of the extra list
  int position = 0;                    // of the first query's own key
  int earlier = 0;                     // the request's queries before this pass
  int whole_begin = 0, whole_end = 0;  // `begin` and `end` of the whole request
  i64 origin = 0, extra_origin = 0;    // the first entry in each index list
  int part = 0;                        // of its tokens' keys, if it is a group

  template <bool kSparse>
  DEVICE static Request load(const Args& args, int index) {
    Request r = kSparse              ? listed(args, index)
                : takes_groups(args) ? group(args, index)
                                     : paged(args, index);
    r.whole_begin = r.begin, r.whole_end = r.end;
    return r;
  }

  DEVICE int first_tile() const { return u32(begin) / kTile; }
  DEVICE int main_tiles() const { return ceil_div(end, kTile) - first_tile(); }
  DEVICE int extra_tiles() const { return ceil_div(extra, kTile); }
  // A request with no keys still needs a team to write its zeros.
  DEVICE int cost() const { return max(1, main_tiles() + extra_tiles()); }

  // The position of the request's first new token, where the columns of a draft mask begin.
  DEVICE int first_draft() const { return position - earlier; }
  DEVICE int position_of(int token) const { return position + token - first_token; }

  // Rows are numbered by query, and then by head within the KV head's group.
  DEVICE Row row(const Args& args, int kv_head, u32 number) const {
    const int query = number / args.group, token = first_token + query;
    const int head = (kv_head - query) * args.group + number;
    if (takes_groups(args)) {
      const int member = Prefixes(args).member(token);
      const int request = divide_small(member, args.batch_tokens);
      return {token, head, request, member - request * args.batch_tokens};
    }
    return args.cu_seqlens_q ? Row{token, head, token, 0}
                             : Row{token, head, index, earlier + query};
  }

  // Calls `write(i, record)` for the records that a query's splits fill. A private part also clears
  // those of the levels that its request does not use.
  template <bool kSparse, class Write>
  DEVICE void record(const Args& args, int query, int first, int stop, Write write) const {
    const Prefixes prefixes(args);
    const int token = first_token + query, slot = token + first * args.split_slots;
    if (takes_groups(args))
      return write(part * args.tokens + prefixes.member(token), int2{slot, slot + stop - first});
    write(token, int2{first, stop});
    const bool in_parts = !kSparse && has_groups(args);
    UNROLL for (int level = 0; level < kPrefixParts - 1; ++level) {
      if (in_parts && !prefixes.of_request(index, kEntryParts + level * kPartWords + kPartEnd, 1))
        write((1 + level) * args.tokens + token, int2{0, 0});
    }
  }

  // Queries `from` to `to` of a whole request.
  DEVICE Request pass(const Args& args, int from, int to) const {
    Request r = *this;
    r.first_token += from, r.q_len = to - from, r.position += from, r.earlier = from;
    if (args.flags & kCausal && !args.draft_mask) r.end = min(end, position + to);
    r.narrow_to_window(args);
    return r;
  }

 private:
  DEVICE static Request listed(const Args& args, int index) {
    const int flags = args.flags;
    const List main =
        List::load(index, args.main_lengths, flags & kMainLengthsInt64, args.main_indptr,
                   flags & kMainIndptrInt64, args.main_stride, args.main_width, args.max_keys);
    const List extra = List::load(index, args.extra_lengths, flags & kExtraLengthsInt64,
                                  args.extra_indptr, flags & kExtraIndptrInt64, args.extra_stride,
                                  args.extra_width, args.max_extra_keys);
    Request r{index, index, 1, 0, main.length, extra.length};
    r.origin = main.origin, r.extra_origin = extra.origin;
    return r;
  }

  DEVICE static Request paged(const Args& args, int index) {
    const int flags = args.flags;
    // Without query bounds the length stands in for them, so that no branch parts the three loads.
    const bool ragged = args.cu_seqlens_q;
    const char* bounds = ragged ? args.cu_seqlens_q : args.seq_lens;
    const bool bounds_int64 = flags & (ragged ? kCuSeqlensQInt64 : kSeqLensInt64);
    const bool in_parts = !kFolds && args.role == kPrivate;
    const int shared =
        in_parts ? Prefixes(args).of_request(index, kEntryPrivate, args.max_keys) : 0;
    const int length = load_clamped(args.seq_lens, index, flags & kSeqLensInt64, args.max_keys);
    const int first = load_clamped(bounds, index, bounds_int64, args.tokens);
    const int next = load_clamped(bounds, index + ragged, bounds_int64, args.tokens);
    Request r{index, ragged ? first : index * args.max_q_len,
              ragged ? clamp(next - first, 0, args.max_q_len) : args.max_q_len, 0, length};
    r.position = length - r.q_len;
    if (has_groups(args)) r.begin = shared;
    if (args.seq_starts) {
      const i64 start = load_whole_index(args.seq_starts, index, flags & kSeqStartsInt64);
      r.begin = clamp<i64>(start, 0, length);
    }
    r.narrow_to_window(args);
    return r;
  }

  // Its keys come before every member's new tokens, so all its queries see them all.
  DEVICE static Request group(const Args& args, int number) {
    const auto field = [&](int i, int most) { return Prefixes(args).of_group(number, i, most); };
    const int place = field(kGroupPlace, args.group_tokens);
    Request r{field(kGroupOwner, args.batch - 1), args.first_group_token + place,
              field(kGroupTokens, args.group_tokens - place), field(kGroupBegin, args.max_keys),
              field(kGroupEnd, args.max_keys)};
    r.position = r.end, r.part = max(1, field(kGroupPart, kPrefixParts - 1));
    r.narrow_to_window(args);
    return r;
  }

  DEVICE void narrow_to_window(const Args& args) {
    if (args.window) begin = max(begin, position + 1 - args.window);
    if (q_len == 0 || begin >= end) begin = end = 0;
  }
};

// The queries of a request that this launch takes, in passes of `pass_tokens`.
struct Passes {
  int from, to;

  DEVICE Passes(const Args& args, const Request& whole)
      : from(max(args.token_begin - whole.first_token, 0)),
        to(min(args.token_end - whole.first_token, whole.q_len)) {
    if (whole.q_len < args.least_q_len || whole.q_len > args.most_q_len) to = 0;
  }

  DEVICE bool any() const { return from < to; }

  DEVICE Request at(const Args& args, const Request& whole, int query) const {
    return whole.pass(args, query, min(query + args.pass_tokens, to));
  }
};

// Lists without lengths are scheduled from the arguments alone.
template <bool kSparse>
DEVICE bool reads_lengths(const Args& args) {
  return !kSparse || args.main_lengths || args.main_indptr || args.extra_lengths ||
         args.extra_indptr;
}

// The keys that every row sees, with no table to consult. Nearly all tiles lie within them.
struct PlainKeys {
  int begin, end;

  DEVICE PlainKeys(const Args& args, const Request& request)
      : begin(max(request.begin, args.window ? request.position + request.q_len - args.window : 0)),
        end(args.draft_mask ? request.first_draft() : request.position + 1 - args.bias_extent) {}

  DEVICE bool hold(int first, int count = kTile) const {
    return first >= begin && first + count <= end;
  }
};
