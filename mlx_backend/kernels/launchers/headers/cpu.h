// A CPU. One thread takes a whole tile, and the compiler spreads each row over its vector lanes.
#include <stdint.h>

#ifndef __clang__
// This optimization turns selections into branches, and a loop with those is not vectorized.
#pragma GCC optimize("no-thread-jumps")
#endif

#define FUNCTION static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)

#define COLUMNS_HELD WIDTH
#define FIRST_LANE true
// Short rows are taken several at a time, so that the values of whole rows are vectorized too.
#define BLOCK (WIDTH <= 32 ? 16 : WIDTH <= 64 ? 8 : 1)
#define FOR_BLOCKS for (int64_t block = first_row; block < end_row; block += BLOCK)
#define FOR_ROWS(hint) \
  PRAGMA(hint) for (int at = 0; at < (end_row - block < BLOCK ? int(end_row - block) : BLOCK); at++)
#define FOR_COLUMNS(hint) PRAGMA(hint) for (int column = 0; column < width; column++)
#define turn column
#define ACROSS_LANES(total, combined)

// g++ cannot vectorize a loop that selects by some kinds of bool, so this hides where it came from.
#define SCALAR_FLAG(name, condition) \
  int32_t name = bool(condition); \
  asm("" : "+r"(name))

namespace refopt {

typedef uint16_t stored_bfloat16;
typedef uint16_t stored_float16;

template <class To, class From> FUNCTION To bit_cast(From a) { return __builtin_bit_cast(To, a); }

FUNCTION float abs(float a) { return __builtin_fabsf(a); }
FUNCTION float rint(float a) { return __builtin_rintf(a); }
FUNCTION float sqrt(float a) { return __builtin_sqrtf(a); }
FUNCTION float floor(float a) { return __builtin_floorf(a); }
FUNCTION float exp(float a) { return __builtin_expf(a); }
FUNCTION float log(float a) { return __builtin_logf(a); }
FUNCTION float tanh(float a) { return __builtin_tanhf(a); }
FUNCTION float pow(float a, float b) { return __builtin_powf(a, b); }
FUNCTION float sinh(float a) { return __builtin_sinhf(a); }
FUNCTION float log1p(float a) { return __builtin_log1pf(a); }
FUNCTION float expm1(float a) { return __builtin_expm1f(a); }

// Compilers do not vectorize their own float16 conversions, so these work on the bits. A float16
// has 13 fraction bits fewer than a float32, and an exponent that is biased by 112 less.
FUNCTION float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFu, sign = uint32_t(bits & 0x8000u) << 16;
  const uint32_t normal = (magnitude << 13) + ((magnitude < 0x7C00u ? 112u : 224u) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400u ? subnormal : normal) | sign);
}

FUNCTION uint16_t to_float16(float a) {
  const float size = abs(a);
  const uint32_t bits = bit_cast<uint32_t>(size), sign = (bit_cast<uint32_t>(a) >> 16) & 0x8000u;
  const uint32_t normal = (bits - (112u << 23) + 0xFFFu + ((bits >> 13) & 1u)) >> 13;
  // The last place of 0.5 is the spacing of subnormal float16s, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t beyond = size == size ? 0x7C00u : 0x7E00u;
  return uint16_t((size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : beyond) | sign);
}

}  // namespace refopt
