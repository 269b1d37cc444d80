// How the two split kernels of a call with prefixes run side by side.
//
// The kernel of the groups comes first, and lets the private one launch only after its own wait for
// the inputs. So the private one reads them at once, and waits for the groups when it has finished.
// Teams that are not allotted end early, which leaves their SMs to the other kernel.
#pragma once

#include "common/prefixes.h"

DEVICE bool follows_groups(const Args& args) { return !kFolds && args.role == kPrivate; }

DEVICE void wait_for_inputs(const Args& args) {
  if (!follows_groups(args)) wait_here_for_predecessor(args.batch);
}

// The merge waits only for the private kernel, which must therefore end last.
DEVICE void wait_for_groups(const Args& args) {
  if (follows_groups(args) && blockIdx.y == 0) wait_for_predecessor();
}

// `allot` in xsplit/_planning/groups.py is the definition.
DEVICE u32 allotted_teams(const Args& args) {
  if (!has_groups(args)) return takes_groups(args) ? 0 : kAllTeams;
  if (!args.group_room) return kAllTeams;
  const Prefixes found(args);
  const u32 shared = found.work(kHeaderShared);
  const u32 in_passes = found.work(kHeaderAttended) / args.group_split_slots;
  const u32 grains = max(2 * shared / 3, in_passes) + kRestartGrains * found.groups();
  const u64 own = u64{grains} * args.group_pace + args.group_start;
  const u64 all = own + kPaceUnit * (found.work(kHeaderPrivate) + kRestartGrains * args.batch);
  const u64 passes = u64(found.groups()) * max(1, ceil_div(in_passes, max(1u, shared)));
  const u64 scaled = own * args.group_teams;
  const u32 step = 2 * passes <= args.group_teams && passes * all <= scaled ? passes : 1;
  const int nearest = divide(divide(scaled, step) + all / 2, all) * step;
  const int teams = max(1, nearest - int(step) * (nearest >= args.group_teams));
  if (takes_groups(args)) return teams;
  return max(1, divide_small(max(args.room - teams * args.group_room, 0), gridDim.x));
}
