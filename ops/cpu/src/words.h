// Sixteen 32-bit words, one for each output of a panel, and the bit operations that unpack quantized weights from them.
#pragma once

#include "vec.h"

namespace asyncllm::ASYNCLLM_ISA {

// The compiler maps operators on these to vector instructions. Each is one register.
using WordRegister = uint32_t __attribute__((vector_size(kRegisterBytes)));
using SignedRegister = int32_t __attribute__((vector_size(kRegisterBytes)));
using FloatRegister = float __attribute__((vector_size(kRegisterBytes)));
constexpr int kRegisters = kLanes * 4 / kRegisterBytes;

// Clang ignores this attribute if it comes after the `=`, and its loads and stores then crash at such addresses.
using UnalignedRegister __attribute__((aligned(4))) = WordRegister;
static_assert(alignof(UnalignedRegister) == 4);

struct Words {
    WordRegister parts[kRegisters];
};

template <class Part>
ALWAYS_INLINE Words by_register(Part part) {
    Words words;
    UNROLLED for (int i = 0; i < kRegisters; ++i) words.parts[i] = WordRegister(part(i));
    return words;
}

ALWAYS_INLINE Words load_words(const uint32_t* from) {
    return by_register([&](int i) { return reinterpret_cast<const UnalignedRegister*>(from)[i]; });
}

ALWAYS_INLINE void store(uint32_t* to, Words words) {
    UNROLLED for (int i = 0; i < kRegisters; ++i) reinterpret_cast<UnalignedRegister*>(to)[i] = words.parts[i];
}

ALWAYS_INLINE Words same_words(uint32_t word) {
    return by_register([&](int) { return WordRegister{} + word; });
}

ALWAYS_INLINE Words operator&(Words a, uint32_t mask) {
    return by_register([&](int i) { return a.parts[i] & mask; });
}

ALWAYS_INLINE Words operator^(Words a, Words b) {
    return by_register([&](int i) { return a.parts[i] ^ b.parts[i]; });
}

ALWAYS_INLINE Words operator+(Words a, Words b) {
    return by_register([&](int i) { return a.parts[i] + b.parts[i]; });
}

ALWAYS_INLINE Words operator-(Words a, Words b) {
    return by_register([&](int i) { return a.parts[i] - b.parts[i]; });
}

ALWAYS_INLINE Words max(Words a, Words b) {
    return by_register([&](int i) { return a.parts[i] > b.parts[i] ? a.parts[i] : b.parts[i]; });
}

ALWAYS_INLINE Words operator<<(Words a, int bits) {
    return by_register([&](int i) { return a.parts[i] << bits; });
}

ALWAYS_INLINE Words operator>>(Words a, int bits) {
    return by_register([&](int i) { return a.parts[i] >> bits; });
}

// Moves the `bits` bits from bit `first` to the bottom of each word, and extends their sign.
ALWAYS_INLINE Words signed_field(Words a, int first, int bits) {
    return by_register([&](int i) { return SignedRegister(a.parts[i] << (32 - first - bits)) >> (32 - bits); });
}

// The floats that have these bits.
ALWAYS_INLINE Vec as_floats(Words words) { return bit_cast<Vec>(words); }

ALWAYS_INLINE Words as_words(Vec v) { return bit_cast<Words>(v); }

ALWAYS_INLINE Vec signed_to_float(Words a) {
    const auto convert = [&](int i) { return __builtin_convertvector(SignedRegister(a.parts[i]), FloatRegister); };
    return as_floats(by_register(convert));
}

// The bits of floats without a sign sort as their values do, and NaN comes last. So unlike `max_of`, this keeps a NaN.
ALWAYS_INLINE float largest_as_float(Words words) {
    return fold(as_floats(words), [](Vec a, Vec b) { return as_floats(max(as_words(a), as_words(b))); });
}

// Keeps as many of each word's low bits as T has.
template <class T>
ALWAYS_INLINE void store_low_bits(T* to, Words words) {
#ifdef __AVX512F__  // GCC 12 would take four instructions for bytes
    if constexpr (sizeof(T) == 1) return _mm512_mask_cvtepi32_storeu_epi8(to, kAll, __m512i(words.parts[0]));
#endif
    uint32_t lanes[kLanes];
    store(lanes, words);
    for (int i = 0; i < kLanes; ++i) to[i] = T(lanes[i]);
}

// What a dot product needs to know of a group of rounded activations, besides their values. Each kind of `Dots` chooses
// its own form for these.
struct GroupTerms {
    int32_t start;  // where a sum starts, which centres the unsigned codes on zero
    int32_t step;   // the group's scale, as a multiple of the row's
};

}  // namespace asyncllm::ASYNCLLM_ISA
