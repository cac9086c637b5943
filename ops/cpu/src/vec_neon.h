// Sixteen floats in four NEON registers. vec_portable.h says what each function does.
#pragma once

#include <arm_neon.h>

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

// GCC loads all of a row's weights before it uses any, and with four panels that takes one register too many.
constexpr int kTileRows = 5, kTilePanels = 3, kRegisterBytes = 16;

struct Vec {
    float32x4_t parts[4];
};

template <class Part>
ALWAYS_INLINE Vec by_part(Part part) {
    return {{part(0), part(1), part(2), part(3)}};
}

ALWAYS_INLINE Vec broadcast(float value) {
    return by_part([&](int) { return vdupq_n_f32(value); });
}

ALWAYS_INLINE Vec load(const float* from) {
    return by_part([&](int i) { return vld1q_f32(from + 4 * i); });
}

ALWAYS_INLINE Vec load(const Float16* from) {
    return by_part([&](int i) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from[4 * i].bits))); });
}

ALWAYS_INLINE Vec load(const Bfloat16* from) {
    return by_part([&](int i) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from[4 * i].bits), 16)); });
}

ALWAYS_INLINE Vec load(const ShrunkE4m3* from) {
    return by_part([&](int i) {
        const uint16x8_t moved = vreinterpretq_u16_s16(vshll_n_s8(vld1_s8(&from[i / 2 * 8].bits), 7));
        const float16x8_t halves = vreinterpretq_f16_u16(vandq_u16(moved, vdupq_n_u16(kE4m3InFloat16)));
        return i % 2 ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves));
    });
}

ALWAYS_INLINE void store(float* to, Vec v) {
    UNROLLED for (int i = 0; i < 4; ++i) vst1q_f32(to + 4 * i, v.parts[i]);
}

ALWAYS_INLINE void store(Float16* to, Vec v) {
    UNROLLED for (int i = 0; i < 4; ++i) vst1_u16(&to[4 * i].bits, vreinterpret_u16_f16(vcvt_f16_f32(v.parts[i])));
}

ALWAYS_INLINE void store_truncated(uint32_t* to, Vec v) {
    UNROLLED for (int i = 0; i < 4; ++i) vst1q_u32(to + 4 * i, vcvtq_u32_f32(v.parts[i]));
}

ALWAYS_INLINE Vec operator+(Vec a, Vec b) {
    return by_part([&](int i) { return a.parts[i] + b.parts[i]; });
}

ALWAYS_INLINE Vec operator-(Vec a, Vec b) {
    return by_part([&](int i) { return a.parts[i] - b.parts[i]; });
}

ALWAYS_INLINE Vec operator*(Vec a, Vec b) {
    return by_part([&](int i) { return a.parts[i] * b.parts[i]; });
}

ALWAYS_INLINE Vec operator/(Vec a, Vec b) {
    return by_part([&](int i) { return a.parts[i] / b.parts[i]; });
}

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
    return by_part([&](int i) { return vfmaq_f32(c.parts[i], a.parts[i], b.parts[i]); });
}

// NEON's own max and min treat NaN and signed zeros differently from vec_portable.h, so these compare and select.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
    return by_part([&](int i) { return vbslq_f32(vcgtq_f32(a.parts[i], b.parts[i]), a.parts[i], b.parts[i]); });
}

ALWAYS_INLINE Vec min(Vec a, Vec b) {
    return by_part([&](int i) { return vbslq_f32(vcltq_f32(a.parts[i], b.parts[i]), a.parts[i], b.parts[i]); });
}

ALWAYS_INLINE Vec low_bits_as_exponent(Vec v) {
    return by_part([&](int i) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v.parts[i]), 23)); });
}

template <int Apart>
ALWAYS_INLINE Vec swapped(Vec v) {
    return by_part([&](int i) {
        if (Apart >= 4) return v.parts[i ^ Apart / 4];
        return Apart == 2 ? vextq_f32(v.parts[i], v.parts[i], 2) : vrev64q_f32(v.parts[i]);
    });
}

ALWAYS_INLINE float first_lane(Vec v) { return vgetq_lane_f32(v.parts[0], 0); }

template <int Size>
ALWAYS_INLINE void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride) {
    transpose_by_element<Size>(from, from_stride, to, to_stride, kLanes, kLanes);
}

// The first index picks one of a lane's two sums, and the second picks lanes 0 to 7 or 8 to 15.
struct Int16Sums {
    uint16x8_t parts[2][2];
};

struct Quads {
    uint16x8_t parts[4][2];
};

ALWAYS_INLINE Int16Sums start_sums(const int16_t* starts) {
    const uint16x8_t even = vdupq_n_u16(starts[0]), odd = vdupq_n_u16(starts[1]);
    return {{{even, even}, {odd, odd}}};
}

ALWAYS_INLINE Quads load_quads(const uint8_t* from) {
    const uint8x16x4_t split = vld4q_u8(from);
    Quads quads;
    UNROLLED for (int j = 0; j < 4; ++j) {
        quads.parts[j][0] = vmovl_u8(vget_low_u8(split.val[j]));
        quads.parts[j][1] = vmovl_high_u8(split.val[j]);
    }
    return quads;
}

ALWAYS_INLINE Int16Sums add_products(Int16Sums sums, const Quads& weights, const int8_t* quad) {
    const uint16x8_t x = vreinterpretq_u16_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four_bytes(quad)))));
    UNROLLED for (int i = 0; i < 2; ++i) {
        uint16x8_t &even = sums.parts[0][i], &odd = sums.parts[1][i];
        even = vmlaq_laneq_u16(vmlaq_laneq_u16(even, weights.parts[0][i], x, 0), weights.parts[1][i], x, 1);
        odd = vmlaq_laneq_u16(vmlaq_laneq_u16(odd, weights.parts[2][i], x, 2), weights.parts[3][i], x, 3);
    }
    return sums;
}

ALWAYS_INLINE Vec sums_to_float(Int16Sums sums, const int16_t* factors) {
    return by_part([&](int i) {
        const auto half = [&](int which) {
            const int16x8_t eight = vreinterpretq_s16_u16(sums.parts[which][i / 2]);
            return i % 2 ? vget_high_s16(eight) : vget_low_s16(eight);
        };
        return vcvtq_f32_s32(vmlal_n_s16(vmull_n_s16(half(0), factors[0]), half(1), factors[1]));
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
