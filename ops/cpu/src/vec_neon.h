// Sixteen floats in four NEON registers. vec_portable.h says what each function does.
#pragma once

#include <arm_neon.h>

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

// GCC loads all of a row's weights before it uses any, and with four panels that takes one register too many.
constexpr int kTileRows = 5, kTilePanels = 3, kRegisterBytes = 16;
constexpr int kFastRows = 5, kFastPanels = 1;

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

}  // namespace asyncllm::ASYNCLLM_ISA
