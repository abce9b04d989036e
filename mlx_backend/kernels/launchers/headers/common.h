// What a kernel's body calls and that is the same on every device. A device's header comes first.
namespace refopt {

// The columns of the table that describes the members of a launch. See launcher.py.
enum { FIRST_TILE, FIRST_ELEMENT, FIRST_ROW, SIZE, TAG, COLUMNS };

template <class T> FUNCTION T multiply(T a, T b) { return a * b; }

// `otherwise`, or a NaN if `a` is one. As a selection, this keeps g++ from vectorizing a loop.
template <class T> FUNCTION T unless_nan(T a, T otherwise) { return otherwise; }

FUNCTION float unless_nan(float a, float otherwise) {
  return bit_cast<float>(bit_cast<uint32_t>(otherwise) | -uint32_t(a != a));
}

FUNCTION int32_t abs(int32_t a) { return a < 0 ? -a : a; }

FUNCTION float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

FUNCTION uint16_t to_bfloat16(float a) {
  const uint32_t bits = bit_cast<uint32_t>(a);
  const uint32_t nearest_even = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  return uint16_t(a == a ? nearest_even : 0x7FC0u);
}

}  // namespace refopt
