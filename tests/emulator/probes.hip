// Small kernels for the tests of the emulator and the build. XSPLIT_PROBE names the one to compile.
#include "common/operands.h"

namespace probes {

// Every thread has one word of `q` and one of `out`.
DEVICE u32 input(int shift = 0) {
  return load<u32>(arguments().q + 4 * (int(thread_id()) + shift));
}
DEVICE void output(u32 value) { store(arguments().out + 4 * thread_id(), value); }

// Goes through LDS whatever the compiler can prove.
template <int kWords = kThreads>
DEVICE auto& word(u32 index) {
  static SHARED u32 words[kWords];
  return ((volatile __attribute__((address_space(3))) u32*)words)[index];
}

DEVICE u32 opposite() { return kThreads - 1 - thread_id(); }

DEVICE void reverse() {
  word(thread_id()) = input();
  sync_block();
  output(word(opposite()));
}

DEVICE void running_sum() { output(prefix_sum(input())); }

DEVICE void quotient() {
  const auto operands = load<Vector<u64, 2>>(arguments().q + 16 * thread_id());
  store(arguments().out + 8 * thread_id(), divide(operands.x, operands.y));
}

DEVICE void read_past_the_end() { output(input(1)); }

DEVICE void read_before_the_start() { output(input(-1)); }

DEVICE void write_to_an_input() { store(arguments().q, 1); }

DEVICE void read_past_lds() { output(word(thread_id() + kThreads)); }

DEVICE void read_unwritten_lds() {
  if (thread_id() != 77) word(thread_id()) = input();
  sync_block();
  output(word(opposite()));
}

// The waves run in order, so here each finds the right value. It is a race all the same.
DEVICE void read_without_a_barrier() {
  word(thread_id()) = input();
  output(word(lane_id()));
}

DEVICE void overwrite_without_a_barrier() {
  word(thread_id()) = input();
  sync_block();
  output(word(thread_id() | 3 * kLanes));
  word(thread_id()) = ~input();
}

DEVICE void write_together() { word(lane_id()) = input(); }

DEVICE void barrier_in_one_wave() {
  if (wave_id() == 0) sync_block();
}

DEVICE void unknown_opcode() { output(bit_cast<u32>(__builtin_amdgcn_sinf(input()))); }

DEVICE void scratch() {
  volatile u32 own[64];
  own[input() % 64] = 1;
  output(own[input(1) % 64]);
}

DEVICE void much_lds() { output(word<20 * 1024>(input())); }

}  // namespace probes

KERNEL { probes::XSPLIT_PROBE(); }
