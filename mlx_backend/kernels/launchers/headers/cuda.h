// CUDA. MLX puts the headers of the 16-bit floats in front of this.
#define FUNCTION __device__ __forceinline__

namespace refopt {

typedef __nv_bfloat16 stored_bfloat16;
typedef __half stored_float16;

template <class To, class From> FUNCTION To bit_cast(From a) {
  To result;
  memcpy(&result, &a, sizeof(To));
  return result;
}

// Only the lanes of one team are sure to be here together.
template <int LANES, class T> FUNCTION T exchange(T a, int distance) {
  const unsigned team = (0xFFFFFFFFu >> (32 - LANES)) << (threadIdx.x % 32 / LANES * LANES);
  return __shfl_xor_sync(team, a, distance);
}

// Unlike a * b, this is never fused with an addition.
FUNCTION float multiply(float a, float b) { return __fmul_rn(a, b); }

FUNCTION float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
FUNCTION uint16_t to_float16(float a) { return __half_as_ushort(__float2half_rn(a)); }

FUNCTION float abs(float a) { return fabsf(a); }
FUNCTION float rint(float a) { return rintf(a); }
FUNCTION float sqrt(float a) { return sqrtf(a); }
FUNCTION float floor(float a) { return floorf(a); }
FUNCTION float exp(float a) { return expf(a); }
FUNCTION float log(float a) { return logf(a); }
FUNCTION float tanh(float a) { return tanhf(a); }
FUNCTION float pow(float a, float b) { return powf(a, b); }
FUNCTION float sinh(float a) { return sinhf(a); }
FUNCTION float log1p(float a) { return log1pf(a); }
FUNCTION float expm1(float a) { return expm1f(a); }

}  // namespace refopt
