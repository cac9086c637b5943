// Sixteen floats in four NEON registers. vec_portable.h says what each function does.
#pragma once

#include <arm_neon.h>

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

// GCC loads all of a row's weights before it uses any, and with four panels that takes one register too many.
constexpr int kTileRows = 5, kTilePanels = 3;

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

// NEON's own max and min treat NaN and the two zeros otherwise.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
    return by_part([&](int i) { return vbslq_f32(vcgtq_f32(a.parts[i], b.parts[i]), a.parts[i], b.parts[i]); });
}

ALWAYS_INLINE Vec min(Vec a, Vec b) {
    return by_part([&](int i) { return vbslq_f32(vcltq_f32(a.parts[i], b.parts[i]), a.parts[i], b.parts[i]); });
}

ALWAYS_INLINE Vec low_bits_as_exponent(Vec v) {
    return by_part([&](int i) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v.parts[i]), 23)); });
}

template <class Combine>
ALWAYS_INLINE float fold(Vec v, Combine combine) {
    v = combine(v, by_part([&](int i) { return v.parts[i ^ 2]; }));
    v = combine(v, by_part([&](int i) { return v.parts[i ^ 1]; }));
    v = combine(v, by_part([&](int i) { return vextq_f32(v.parts[i], v.parts[i], 2); }));
    v = combine(v, by_part([&](int i) { return vrev64q_f32(v.parts[i]); }));
    return vgetq_lane_f32(v.parts[0], 0);
}

template <int Size>
ALWAYS_INLINE void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride) {
    transpose_by_element<Size>(from, from_stride, to, to_stride, kLanes, kLanes);
}

struct Ints {
    int32x4_t parts[4];
};

struct Pairs {
    int16x8_t firsts[2], seconds[2];
};

ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
    const int8x16x2_t split = vld2q_s8(from);
    return {{vmovl_s8(vget_low_s8(split.val[0])), vmovl_high_s8(split.val[0])},
            {vmovl_s8(vget_low_s8(split.val[1])), vmovl_high_s8(split.val[1])}};
}

ALWAYS_INLINE Ints add_products(Ints sums, Pairs weights, const int16_t* pair) {
    const int16x4_t x = vreinterpret_s16_s32(vdup_n_s32(pair_bits(pair)));
    UNROLLED for (int half = 0; half < 2; ++half) {
        const int16x8_t firsts = weights.firsts[half], seconds = weights.seconds[half];
        int32x4_t &low = sums.parts[2 * half], &high = sums.parts[2 * half + 1];
        low = vmlal_lane_s16(vmlal_lane_s16(low, vget_low_s16(firsts), x, 0), vget_low_s16(seconds), x, 1);
        high = vmlal_high_lane_s16(vmlal_high_lane_s16(high, firsts, x, 0), seconds, x, 1);
    }
    return sums;
}

ALWAYS_INLINE Vec to_floats(Ints v) {
    return by_part([&](int i) { return vcvtq_f32_s32(v.parts[i]); });
}

}  // namespace asyncllm::ASYNCLLM_ISA
