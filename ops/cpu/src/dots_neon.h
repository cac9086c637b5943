// Dot products of quantized weights on NEON. dots_portable.h says what each function does.
#pragma once

#include "words.h"

#define UNROLLED_OPERANDS _Pragma("GCC unroll 32")

namespace asyncllm::ASYNCLLM_ISA {

constexpr int kFewRows = 3, kScaledRows = 5, kUnrolledQuads = 1;

ALWAYS_INLINE Vec low_halves_to_float(Words words) {
    return by_part([&](int i) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(uint32x4_t(words.parts[i])))); });
}

ALWAYS_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
    return by_register([&](int i) { return vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices.parts[i])); });
}

// NEON multiplies signed bytes. A narrow code is one already, and flipping a wide code's top bit subtracts its centre.
template <bool Wide>
struct SignedDots {
    using Input = int8_t;
    static constexpr int kOperands = 1;
    int32x4_t sums[kRegisters];

    static GroupTerms terms(const int32_t* sums, int centre, int step) {
        return {Wide ? 0 : -centre * (sums[0] + sums[1]), bit_cast<int32_t>(float(step))};
    }

    static ALWAYS_INLINE Words operand(Words quad, int) { return Wide ? quad ^ same_words(0x80808080) : quad; }

    ALWAYS_INLINE void start(int32_t first) {
        UNROLLED for (int i = 0; i < kRegisters; ++i) sums[i] = vdupq_n_s32(first);
    }

    ALWAYS_INLINE void add(Words operand, const Input* x) {
        const int8x16_t quad = vreinterpretq_s8_s32(vdupq_n_s32(four_bytes(x)));
        UNROLLED for (int i = 0; i < kRegisters; ++i) {
            const int8x16_t codes = int8x16_t(operand.parts[i]);
#ifdef __ARM_FEATURE_DOTPROD
            sums[i] = vdotq_s32(sums[i], codes, quad);
#else
            const int16x8_t low = vmull_s8(vget_low_s8(codes), vget_low_s8(quad));
            sums[i] = vpadalq_s16(sums[i], vpaddq_s16(low, vmull_high_s8(codes, quad)));
#endif
        }
    }

    ALWAYS_INLINE Vec finish(int32_t step) const {
        return by_part([&](int i) { return vcvtq_f32_s32(sums[i]); }) * broadcast(bit_cast<float>(step));
    }
};

using NarrowDots = SignedDots<false>;
using WideDots = SignedDots<true>;
using BoundedDots = WideDots;

struct UnsignedDots : SignedDots<false> {
    using Input = uint8_t;

    ALWAYS_INLINE void add(Words operand, const Input* x) {
        const uint8x16_t quad = vreinterpretq_u8_s32(vdupq_n_s32(four_bytes(x)));
        UNROLLED for (int i = 0; i < kRegisters; ++i) {
            const uint8x16_t codes = uint8x16_t(operand.parts[i]);
#ifdef __ARM_FEATURE_DOTPROD
            sums[i] = int32x4_t(vdotq_u32(uint32x4_t(sums[i]), codes, quad));
#else
            const uint32x4_t low = vpaddlq_u16(vmull_u8(vget_low_u8(codes), vget_low_u8(quad)));
            sums[i] += int32x4_t(vpaddq_u32(low, vpaddlq_u16(vmull_high_u8(codes, quad))));
#endif
        }
    }
};

}  // namespace asyncllm::ASYNCLLM_ISA
