// Dot products of quantized weights on AVX2 and AVX-512. dots_portable.h says what each function does.
#pragma once

#include "words.h"

#define UNROLLED_OPERANDS _Pragma("GCC unroll 32")

namespace asyncllm::ASYNCLLM_ISA {

constexpr int kFewRows = 3, kScaledRows = 6;

#ifdef __AVX512F__
using Register = __m512i;
#define X86(name) _mm512_##name

ALWAYS_INLINE Register repeat_128(const void* from) { return _mm512_maskz_broadcast_i32x4(kAll, load_128(from)); }

ALWAYS_INLINE Vec low_halves_to_float(Words words) {
    return {_mm512_maskz_cvtph_ps(kAll, _mm512_maskz_cvtepi32_epi16(kAll, Register(words.parts[0])))};
}
#else
using Register = __m256i;
#define X86(name) _mm256_##name

ALWAYS_INLINE Register repeat_128(const void* from) { return _mm256_broadcastsi128_si256(load_128(from)); }

ALWAYS_INLINE Vec low_halves_to_float(Words words) {
    const Words low = words & 0xFFFF;
    const Register mixed = _mm256_packus_epi32(Register(low.parts[0]), Register(low.parts[1]));
    const Register halves = _mm256_permute4x64_epi64(mixed, 0b11011000);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
#endif

ALWAYS_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
    return by_register([&](int i) { return X86(shuffle_epi8)(repeat_128(table), Register(indices.parts[i])); });
}

// What the kinds of dots that keep 32-bit sums share.
struct Int32Dots {
    Words sums;

    static GroupTerms terms(const int32_t* sums, int centre, int step) {
        return {-centre * (sums[0] + sums[1]), bit_cast<int32_t>(float(step))};
    }

    ALWAYS_INLINE void start(int32_t first) { sums = same_words(first); }

    ALWAYS_INLINE Vec finish(int32_t step) const {
        return signed_to_float(sums) * broadcast(bit_cast<float>(step));
    }
};

#ifdef __AVX512VNNI__

constexpr int kUnrolledQuads = 8;

struct NarrowDots : Int32Dots {
    using Input = int8_t;
    static constexpr int kOperands = 1;

    static ALWAYS_INLINE Words operand(Words quad, int) { return quad; }

    ALWAYS_INLINE void add(Words operand, const Input* x) {
        // With the intrinsic, GCC 12 copies each sum to another register and back at every step.
        asm("vpdpbusd %2, %1, %0" : "+v"(sums.parts[0]) : "v"(operand.parts[0]), "v"(X86(set1_epi32)(four_bytes(x))));
    }
};

using WideDots = NarrowDots;

// The instruction takes one side signed and the other not. Flipping a code's top bit subtracts its centre.
struct UnsignedDots : Int32Dots {
    using Input = uint8_t;
    static constexpr int kOperands = 1;

    static GroupTerms terms(const int32_t* sums, int, int step) { return Int32Dots::terms(sums, 0, step); }

    static ALWAYS_INLINE Words operand(Words quad, int) { return quad ^ same_words(0x80808080); }

    ALWAYS_INLINE void add(Words operand, const Input* x) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sums.parts[0]) : "v"(X86(set1_epi32)(four_bytes(x))), "v"(operand.parts[0]));
    }
};

#else

constexpr int kUnrolledQuads = 1;

// Each output has two 16-bit sums, over half of the group's inputs each. They may wrap around on the way, but end
// within 16 * 16 * 127 or 8 * 32 * 127 of zero, or the bound that int8_format.h sets, which fits. So 32 products take
// two instructions.
struct NarrowDots {
    using Input = int8_t;
    using Sums = uint16_t __attribute__((vector_size(kRegisterBytes)));
    static constexpr int kOperands = 1;
    Sums sums[kRegisters];

    static GroupTerms terms(const int32_t* sums, int centre, int step) {
        const int16_t starts[] = {int16_t(-centre * sums[0]), int16_t(-centre * sums[1])};
        return {four_bytes(starts), step << 16 | step};
    }

    static ALWAYS_INLINE Words operand(Words quad, int) { return quad; }

    ALWAYS_INLINE void start(int32_t first) {
        UNROLLED for (int i = 0; i < kRegisters; ++i) sums[i] = Sums(X86(set1_epi32)(first));
    }

    ALWAYS_INLINE void add(Words operand, const Input* x) {
        const Register quad = X86(set1_epi32)(four_bytes(x));
        UNROLLED for (int i = 0; i < kRegisters; ++i) {
            sums[i] += Sums(X86(maddubs_epi16)(Register(operand.parts[i]), quad));
            asm("" : "+v"(sums[i]));  // or GCC would compute all the products first, and run out of registers
        }
    }

    ALWAYS_INLINE Vec finish(int32_t step) const {
        const Register steps = X86(set1_epi32)(step);
        return signed_to_float(by_register([&](int i) { return X86(madd_epi16)(Register(sums[i]), steps); }));
    }
};

// Two products of full bytes can overflow 16 bits, so these widen both sides, and take a quad as two pairs.
struct WideDots : Int32Dots {
    using Input = int16_t;
    static constexpr int kOperands = 2;

    static ALWAYS_INLINE Words operand(Words quad, int pair) {
        constexpr uint8_t kZero = 0x80;
        static constexpr uint8_t kPairs[2][16] = {
            {0, kZero, 1, kZero, 4, kZero, 5, kZero, 8, kZero, 9, kZero, 12, kZero, 13, kZero},
            {2, kZero, 3, kZero, 6, kZero, 7, kZero, 10, kZero, 11, kZero, 14, kZero, 15, kZero}};
        return by_register([&](int i) { return X86(shuffle_epi8)(Register(quad.parts[i]), repeat_128(kPairs[pair])); });
    }

    ALWAYS_INLINE void add(Words operand, const Input* x) {
        const Register pair = X86(set1_epi32)(four_bytes(x));
        UNROLLED for (int i = 0; i < kRegisters; ++i) {
            sums.parts[i] += WordRegister(X86(madd_epi16)(Register(operand.parts[i]), pair));
            asm("" : "+v"(sums.parts[i]));
        }
    }
};

using UnsignedDots = WideDots;

#endif
#undef X86

using BoundedDots = NarrowDots;

}  // namespace asyncllm::ASYNCLLM_ISA
