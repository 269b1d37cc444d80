// Reads what `find_prefixes` left; xsplit/_spec/prefixes.py has the layout. It may be stale, so
// every value is clamped before it leads anywhere.
//
// One launch takes the groups, and another the requests' private parts. A group is a request whose
// queries are its members'. Those are numbered anew, so each part of a token has slots of its own.
#pragma once

#include "common/operands.h"

constexpr u32 kAllTeams = ~0u;

DEVICE bool takes_groups(const Args& args) { return kTakesGroups && args.role == kGrouped; }

class Prefixes {
 public:
  DEVICE explicit Prefixes(const Args& args) : args_(args) {}

  DEVICE int groups() const { return word(kHeaderGroups, args_.batch); }
  DEVICE u32 work(int field) const { return word(field, kMostWork); }

  DEVICE int of_request(int index, int field, int most) const {
    return word(kHeaderWords + index * kEntryWords + field, most);
  }

  DEVICE int of_group(int number, int field, int most) const {
    return word(kHeaderWords + args_.batch * kEntryWords + number * kGroupWords + field, most);
  }

  // The call's own token that a group's token stands for.
  DEVICE int member(int token) const {
    const int place = min(token - args_.first_group_token, args_.group_tokens - 1);
    return word(words_before_members() + place, args_.tokens - 1);
  }

  DEVICE int words_before_members() const {
    return kHeaderWords + args_.batch * (kEntryWords + kGroupWords);
  }

 private:
  DEVICE int word(int i, int most) const { return load_clamped(args_.prefixes, i, false, most); }

  const Args& args_;
};

// Whether the call's requests are read in parts.
DEVICE bool has_groups(const Args& args) {
  return !kFolds && args.role != kUnshared && Prefixes(args).groups() > 0;
}

DEVICE int line_requests(const Args& args) {
  return takes_groups(args) ? Prefixes(args).groups() : args.batch;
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
      const u32 most = part ? args.group_teams : args.split_limit;
      if (part) {
        jumps_[part] = u32(own.x) - before * u32(args.group_split_slots) - origin;
        origin += jumps_[part];
      } else {
        jumps_[0] = token + u32(own.x) * u32(args.split_slots);
      }
      ends_[part] = before += owned ? min(u32(own.y) - u32(own.x), most) : 0;
    }
  }

  DEVICE int count() const { return ends_[kPrefixParts - 1]; }

  // Negative where there is none.
  DEVICE int operator[](int i) const {
    u32 slot = u32(i) * u32(args_.group_split_slots);
    UNROLL for (int part = 1; part < kPrefixParts; ++part) {
      slot += jumps_[part] * (i >= ends_[part - 1]);
    }
    if (i < ends_[0]) slot = jumps_[0] + u32(i) * u32(args_.split_slots);
    const u32 slots =
        args_.first_group_token + args_.group_tokens + args_.group_teams * args_.group_split_slots;
    return i < count() && slot < slots ? int(slot) : -1;
  }

 private:
  const Args& args_;
  u32 jumps_[kPrefixParts];  // the private part's first slot; then from where the last would go on
  int ends_[kPrefixParts];
};
