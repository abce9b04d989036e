// Stands in for metal_stdlib, so that a C++ compiler takes a Metal kernel's source. It has only
// what the kernels may use, and it is as inexact as Apple's specification lets a GPU be.
#include <stdint.h>

#ifdef CHECK_ADDRESS_SPACES  // clang only
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#else
#define device
#define constant
#endif

typedef unsigned uint;
typedef unsigned short ushort;
typedef _Float16 half;
typedef half float16_t;
enum class bfloat16_t : uint16_t {};
struct uint3 { uint x, y, z; };

template <class To, class From> To as_type(From a) { return __builtin_bit_cast(To, a); }

// Waits until the lane at this distance has come to the same point, and returns what it brought.
extern "C" {
uint32_t (*exchange_with_lane)(uint32_t bits, int distance);
}

namespace metal {

template <class T> T simd_shuffle_xor(T a, ushort distance) {
  return as_type<T>(exchange_with_lane(as_type<uint32_t>(a), distance));
}

inline float abs(float a) { return __builtin_fabsf(a); }
inline float floor(float a) { return __builtin_floorf(a); }
inline float rint(float a) { return __builtin_rintf(a); }

namespace precise {

// The true result, moved by four units in the last place. Its own last bit picks the direction.
inline float inexact(double exact) {
  const float result = float(exact);
  const uint32_t bits = as_type<uint32_t>(result);
  if (result == exact || !__builtin_isnormal(result)) return result;
  return as_type<float>(bits & 1 ? bits + 4 : bits - 4);
}

inline float sqrt(float a) { return __builtin_sqrtf(a); }
inline float sinh(float a) { return inexact(__builtin_sinh(a)); }
inline float tanh(float a) { return inexact(__builtin_tanh(a)); }
inline float pow(float a, float b) { return inexact(__builtin_pow(a, b)); }
inline float exp(float a) { return inexact(__builtin_exp(a)); }
inline float log(float a) { return inexact(__builtin_log(a)); }

}  // namespace precise
}  // namespace metal

using namespace metal;

// Metal has no such types, and reserves the other words.
#define double not_in_metal::
#define thread not_a_name_in_metal::
#define threadgroup not_a_name_in_metal::
#define vertex not_a_name_in_metal::
#define fragment not_a_name_in_metal::
