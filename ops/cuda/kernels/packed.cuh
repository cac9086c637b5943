// Unpacks quantized weights in registers. `formats/encoding.py` and `formats/packed.py` say what the bits mean and
// where they lie, and `quantized.py` describes one encoding in the macros that are used here.
//
// Four neighbouring threads share a group of 32 inputs. Thread t of them takes quad t and quad t + 4, which are its
// parts of the group's two halves, for each of kOutputs neighbouring outputs.
#pragma once
#include "common.cuh"

constexpr int kPanel = 16, kBlock = 256, kGroup = 32, kHalf = 16, kQuad = 4;
constexpr int kGroupsPerBlock = kBlock / kGroup;
constexpr int kOutputs = THREAD_OUTPUTS;
constexpr int kBlockWords = FACTOR_WORDS + kGroupsPerBlock * CODE_BITS;
constexpr int kLowBits = CODE_BITS == 8 ? 8 : CODE_BITS >= 4 ? 4 : 2, kHighBits = CODE_BITS - kLowBits;

enum class Codes { integer, table, fp4, fp8 };
constexpr Codes kCodes = Codes::CODES;

// The same word of each of this thread's outputs.
struct alignas(4 * kOutputs) Words {
  unsigned of[kOutputs];
};
constexpr int kWordStride = kPanel / kOutputs;

// The 16-bit values of four neighbouring inputs.
struct alignas(8) Quad {
  unsigned pairs[2];
};

__device__ inline int quad_of_thread() { return threadIdx.x % 4; }

__device__ inline int row_words(int inputs) {
  return divide_up(inputs, kBlock) * FACTOR_WORDS + divide_up(inputs, kGroup) * CODE_BITS;
}

// The first word of `output` and of the neighbours that follow it.
__device__ inline const Words* find_row(const unsigned* weights, int output, int inputs) {
  const i64 panel = output / kPanel;
  return reinterpret_cast<const Words*>(weights + panel * row_words(inputs) * kPanel + output % kPanel);
}

__device__ inline const Words* find_block(const Words* row, int block) {
  return row + block * (kBlockWords * kWordStride);
}

enum class Type { none, float32, bfloat16, float16, e4m3, e8m0, int8, uint8, uint4 };

// The words that hold one factor's values for a group. `group` counts from the start of its block.
template <Type kType, int kBits, int kSpan, int kFirstBit>
struct Factor {
  static constexpr bool kStored = kType != Type::none, kByHalf = kSpan == kHalf;
  static constexpr bool kTwoWords = kByHalf && kBits == 32;
  static_assert(!kByHalf || kFirstBit % (2 * kBits) == 0, "narrower values of one group must share a word");
  Words words[1 + kTwoWords];

  __device__ static unsigned first_bit(unsigned group, int half) {
    return kFirstBit + (group * kGroup + kByHalf * half * kHalf) / kSpan * kBits;
  }

  __device__ void load(const Words* block, int group) {
    if constexpr (kStored)
      for (int half = 0; half <= kTwoWords; ++half) words[half] = block[first_bit(group, half) / 32 * kWordStride];
  }

  // The value is in the lowest bits, with its neighbours above it.
  __device__ unsigned bits(int group, int half, int output) const {
    return words[kTwoWords * half].of[output] >> first_bit(group, half) % 32;
  }

  __device__ float value(int group, int half, int output, float if_missing) const {
    const unsigned stored = kStored ? bits(group, half, output) : 0;
    switch (kType) {
      case Type::none: return if_missing;
      case Type::float32: return __uint_as_float(stored);
      case Type::bfloat16: return __uint_as_float(stored << 16);
      case Type::float16: return widen_float16(stored);
      case Type::e4m3: return __uint_as_float(static_cast<int>(stored << 24) >> 4 & 0x87F00000) * 0x1p120f;
      case Type::e8m0: return __uint_as_float(Max()((stored & 0xFF) << 23, 1u << 22));
      case Type::int8: return static_cast<signed char>(stored);
      default: return stored & (kBits == 4 ? 0xF : 0xFF);
    }
  }
};

#define FACTOR(name) Factor<Type::name##_TYPE, name##_BITS, name##_SPAN, name##_FIRST_BIT>
using Scale = FACTOR(SCALE);
using BlockScale = FACTOR(BLOCK_SCALE);
using Zero = FACTOR(ZERO);
using Minimum = FACTOR(MINIMUM);
using BlockMinimum = FACTOR(BLOCK_MINIMUM);

// A small zero point comes off the codes, which stay exact in 16 bits. Any other is applied in float32.
constexpr bool kSmallZero = Type::ZERO_TYPE == Type::uint4 && CODE_BITS < 8;
constexpr bool kFloatZero = Zero::kStored && !kSmallZero;

// One plane of a group's codes.
template <int kBits>
struct Plane {
  Words words[1 + kBits / 8];

  __device__ void load(const Words* first) {
    for (int i = 0; i <= kBits / 8; ++i) words[i] = first[(quad_of_thread() % kBits + 4 * i) * kWordStride];
  }

  // A byte for each code of the quad.
  __device__ unsigned quad(int half, int output) const {
    constexpr unsigned kMask = ((1 << kBits) - 1) * 0x01010101u;
    if constexpr (kBits == 8) return words[half].of[output];
    else return words[0].of[output] >> (quad_of_thread() / kBits * kBits + 4 * half) & kMask;
  }
};

template <>
struct Plane<0> {
  __device__ void load(const Words*) {}
  __device__ unsigned quad(int, int) const { return 0; }
};

__device__ inline unsigned pair_of(float value) { return narrow(value) * 0x10001u; }

// Two bytes of a word as 16-bit floats, less `zero`, which is at most 128. A byte becomes the mantissa of a float whose
// last place is worth 1, so that one exact subtraction converts it.
__device__ inline unsigned integer_pair(unsigned bytes, int first, int second, unsigned zero) {
  constexpr unsigned kExponents = BFLOAT16 ? 0x43004300 : 0x64006400;
  const unsigned selector = 0x5050 | second << 8 | first;
  if constexpr (BFLOAT16 && (CODE_BITS == 8 || kCodes == Codes::table)) {
    // The mantissa has only 7 bits. The eighth lands in the exponent, and picks whether 128 or 256 is subtracted.
    const unsigned placed = permute_bytes(bytes ^ 0x80808080, kExponents, selector);
    const unsigned centred = multiply_add_pairs(placed & 0xFF80FF80, pair_of(-1), placed & 0xFF7FFF7F);
    return zero == 128 ? centred : multiply_add_pairs(centred, pair_of(1), pair_of(128.0f - zero));
  } else {
    return multiply_add_pairs(kExponents + zero * 0x10001, pair_of(-1), permute_bytes(bytes, kExponents, selector));
  }
}

// The small floats at the top of two neighbouring bytes, as 16-bit floats. Their bits are moved to the wider type's
// places, and a product makes up for the exponent's other bias. That is right for subnormal numbers too.
template <int kExponentBits, int kMantissaBits>
__device__ unsigned float_pair(unsigned bytes, int first) {
  constexpr int kWideMantissaBits = BFLOAT16 ? 7 : 10, kWideBias = BFLOAT16 ? 127 : 15;
  constexpr unsigned kMagnitude = (1 << (kExponentBits + kMantissaBits)) - 1;
  constexpr unsigned kKept = 0x8000 | kMagnitude << (kWideMantissaBits - kMantissaBits);
  constexpr unsigned kCorrection = (2 * kWideBias - ((1 << (kExponentBits - 1)) - 1)) << kWideMantissaBits;
  const unsigned sign_extended = permute_bytes(bytes, 0, 0x9180 + first * 0x1111);
  const unsigned moved = sign_extended << (kWideMantissaBits + kExponentBits - 7) & kKept * 0x10001;
  return multiply_add_pairs(moved, kCorrection * 0x10001, pair_of(-0.0f));
}

// The table's bytes for the four lowest nibbles of `codes`.
__device__ inline unsigned look_up(unsigned codes) {
  const unsigned within = codes & 0x7777;
  const unsigned low = permute_bytes(TABLE_0, TABLE_1, within), high = permute_bytes(TABLE_2, TABLE_3, within);
  return permute_bytes(low, high, (codes >> 1 & 0x4444) | 0x3210);
}

// This thread's part of one output's half group. A weight is `scale * (value - zero) - minimum`.
struct Unpacked {
  Quad values;
  float scale, zero, minimum;
};

// This thread's words of one group. Loading is apart from unpacking, so that many loads can be in flight.
struct PackedGroup {
  Plane<kLowBits> low;
  Plane<kHighBits> high;
  Scale scale;
  BlockScale block_scale;
  Zero zero;
  Minimum minimum;
  BlockMinimum block_minimum;

  __device__ void load(const Words* block, int group) {
    const Words* codes = block + (FACTOR_WORDS + group * CODE_BITS) * kWordStride;
    low.load(codes);
    high.load(codes + kLowBits * kWordStride);
    scale.load(block, group);
    block_scale.load(block, group);
    zero.load(block, group);
    minimum.load(block, group);
    block_minimum.load(block, group);
  }

  __device__ Unpacked unpack(int group, int half, int output) const {
    return {
        values(group, half, output),
        block_scale.value(group, half, output, 1) * scale.value(group, half, output, 1),
        kFloatZero ? zero.value(group, half, output, 0) : 0,
        block_minimum.value(group, half, output, 1) * minimum.value(group, half, output, 0),
    };
  }

  __device__ Quad values(int group, int half, int output) const {
    if constexpr (kCodes == Codes::table) {  // a word's nibbles belong to the two halves in turn
      const unsigned first = look_up(low.words[0].of[output]), second = look_up(low.words[0].of[output] >> 16);
      return {integer_pair(first, half, half + 2, CODE_ZERO), integer_pair(second, half, half + 2, CODE_ZERO)};
    } else if constexpr (kCodes == Codes::fp4) {
      const unsigned bytes = low.words[0].of[output] << 4 * (1 - half);
      return {float_pair<2, 1>(bytes, 0), float_pair<2, 1>(bytes, 2)};
    } else if constexpr (kCodes == Codes::fp8) {
      return {float_pair<4, 3>(low.quad(half, output), 0), float_pair<4, 3>(low.quad(half, output), 2)};
    } else {
      const unsigned bytes = low.quad(half, output) | high.quad(half, output) << kLowBits;
      const unsigned less = kSmallZero ? zero.bits(group, half, output) & 0xF : CODE_ZERO;
      return {integer_pair(bytes, 0, 1, less), integer_pair(bytes, 2, 3, less)};
    }
  }
};
