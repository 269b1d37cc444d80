// The arguments, as one form of a split kernel knows them: see xsplit/_spec/forms.py.
#pragma once

#include <climits>

#include "cuda/ptx/sm80.cuh"

// The host has checked all that this makes a constant.
DEVICE Args narrowed(Args args) {
  XSPLIT_CLEAR_RARE(args);
  args.flags &= ~(kRareFlags | (kForm == Form::kPlain ? kFp4Flags : 0));
  args.step_keys[0] = INT_MAX;
  args.role = kForm == Form::kPrivate ? kPrivate : kForm == Form::kGrouped ? kGrouped : kUnshared;
  if (args.role != kUnshared) args.window = 0;
  if (kForm == Form::kPasses || kForm == Form::kGrouped) {
    __builtin_assume(args.pass_tokens != 0);
  } else {
    args.pass_tokens = 0;
  }
  if (kForm == Form::kFixed) __builtin_assume(args.mode != kBalanced), args.split_tiles = 0;
  // Requests that are dealt whole do not depend on the mode.
  if (kForm == Form::kPlain || kForm == Form::kFp4 || kForm == Form::kGrouped)
    args.mode = kBalanced;
  return args;
}

DEVICE decltype(auto) in_form(const Args& args) {
  if constexpr (kForm == Form::kGeneral) {
    return args;
  } else {
    return narrowed(args);
  }
}

// A kernel's own arguments, of which the compiler then keeps nothing in registers across a loop.
DEVICE const Args& read_anew(const Args& given) {
  int zero;
  asm volatile("mov.u32 %0, 0;" : "=r"(zero));
  return (&given)[zero];
}
