// Metal. MLX puts metal_stdlib and its own typedefs in front of this.
#pragma METAL fp contract(off)
#define FUNCTION inline

namespace refopt {

typedef bfloat16_t stored_bfloat16;
typedef half stored_float16;

template <class To, class From> FUNCTION To bit_cast(From a) { return as_type<To>(a); }

template <int LANES, class T> FUNCTION T exchange(T a, int distance) {
  return metal::simd_shuffle_xor(a, ushort(distance));
}

FUNCTION float from_float16(uint16_t bits) { return float(as_type<half>(bits)); }
FUNCTION uint16_t to_float16(float a) { return as_type<uint16_t>(half(a)); }

FUNCTION float abs(float a) { return metal::abs(a); }
FUNCTION float rint(float a) { return metal::rint(a); }
FUNCTION float sqrt(float a) { return metal::precise::sqrt(a); }
FUNCTION float floor(float a) { return metal::floor(a); }
FUNCTION float exp(float a) { return metal::precise::exp(a); }
FUNCTION float log(float a) { return metal::precise::log(a); }
FUNCTION float tanh(float a) { return metal::precise::tanh(a); }
FUNCTION float pow(float a, float b) { return metal::precise::pow(a, b); }
FUNCTION float sinh(float a) { return metal::precise::sinh(a); }

// Metal has neither of these. In both, the rounding error of u cancels in a quotient (Kahan).
FUNCTION float log1p(float a) {
  const float u = 1.0f + a;
  const bool is_infinite = bit_cast<uint32_t>(a) == 0x7F800000u;
  return u == 1.0f || is_infinite ? a : metal::precise::log(u) * (a / (u - 1.0f));
}

FUNCTION float expm1(float a) {
  const float u = metal::precise::exp(a);
  if (metal::abs(a) > 0.5f) return u - 1.0f;
  return u == 1.0f ? a : (u - 1.0f) * (a / metal::precise::log(u));
}

}  // namespace refopt
