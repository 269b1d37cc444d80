// Reads what `find_prefixes` left; xsplit/_spec/prefixes.py has the layout. It may be stale, so
// every value is clamped before it leads anywhere.
//
// Where requests share, the line holds their private parts and then the groups. A group is a
// request whose queries are its members'. Those are numbered on from the call's last token, so
// each part of a token has slots of its own in scratch.
#pragma once

#include "common/operands.h"

// Whether this launch takes the line of a batch that shares.
DEVICE bool takes_groups(const Args& args) { return kTakesGroups && args.role == kGrouped; }

class Prefixes {
 public:
  DEVICE explicit Prefixes(const Args& args) : args_(args) {}

  DEVICE int groups() const { return word(kHeaderGroups, args_.batch); }

  DEVICE int of_request(int index, int field, int most) const {
    return word(kHeaderWords + index * kEntryWords + field, most);
  }

  DEVICE int of_group(int number, int field, int most) const {
    return word(kHeaderWords + args_.batch * kEntryWords + number * kGroupWords + field, most);
  }

  // The call's own token that a group's token stands for.
  DEVICE int member(int token) const {
    const int place = min(token - args_.tokens, args_.group_tokens - 1);
    return word(kHeaderWords + args_.batch * (kEntryWords + kGroupWords) + place, args_.tokens - 1);
  }

 private:
  DEVICE int word(int i, int most) const { return load_clamped(args_.prefixes, i, false, most); }

  const Args& args_;
};

// A call with prefixes launches two split kernels, and the device picks the one that works.
DEVICE bool stands_by(const Args& args) {
  return args.role != kAlways && (Prefixes(args).groups() > 0) != (args.role == kGrouped);
}

// Requests on the line, groups included.
DEVICE int line_requests(const Args& args) {
  return args.batch + (takes_groups(args) ? Prefixes(args).groups() : 0);
}

// The slots of all the parts of a token, as one list.
class PartSlots {
 public:
  // `record(i)` loads one from scratch.
  template <class Record>
  DEVICE PartSlots(const Args& args, int token, bool owned, Record record) : args_(args) {
    u32 before = 0, origin = 0;
    UNROLL for (int part = 0; part < kPrefixParts; ++part) {
      const int2 own = record(part * args.tokens + token);
      jumps_[part] = u32(own.x) - before * u32(args.part_split_slots) - origin;
      origin += jumps_[part];
      ends_[part] = before += owned ? min(u32(own.y) - u32(own.x), u32(args.part_teams)) : 0;
    }
  }

  DEVICE int count() const { return ends_[kPrefixParts - 1]; }

  // Negative where there is none.
  DEVICE int operator[](int i) const {
    u32 slot = jumps_[0] + u32(i) * u32(args_.part_split_slots);
    UNROLL for (int part = 1; part < kPrefixParts; ++part) {
      slot += jumps_[part] * (i >= ends_[part - 1]);
    }
    return i < count() && slot < u32(args_.part_slots) ? int(slot) : -1;
  }

 private:
  const Args& args_;
  u32 jumps_[kPrefixParts];  // from where the part before would go on
  int ends_[kPrefixParts];
};
