// Widens e4m3fn with integer instructions. It is plain C++, so a test runs it on every input.
#pragma once

#include <cstdint>

constexpr float kPlacedE4m3fnShortfall = 256;

// Bytes 0 and 2, between zero bytes, as two float16 of 1/256 of their values. NaN stays NaN.
//
// The shift puts exponent and mantissa in float16's fields, and the sign in bit 14. Taking that
// from a number between the largest magnitude and NaN's leaves in bits 15 and 14:
//   00 for a positive number, which flips nothing;
//   11 for a negative one, which moves its sign to bit 15;
//   11 or 10 for NaN, either of which leaves bit 14 set, and so fills the exponent.
// The 0x40 takes up a borrow from the lower half.
DEVICE uint32_t place_e4m3fn(uint32_t bytes) {
  // As products, which run beside the logic instructions and not in their pipe.
  const uint32_t fields = bytes * 128, flips = bytes * -128u + 0x3f403f40;
  return fields ^ (flips & 0xc000c000);
}
