// Sixteen floats in one AVX-512 register. vec_portable.h says what each function does.
#pragma once

#include "transpose_avx2.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int kTileRows = 12, kTilePanels = 8, kRegisterBytes = 64;
constexpr int kFastRows = 8, kFastPanels = 2;
// GCC 12 warns of an uninitialized value inside the unmasked intrinsics, so we use the masked ones with every lane on.
// They compile to the same instructions.
constexpr __mmask16 kAll = 0xFFFF;

struct Vec {
    __m512 all;
};

ALWAYS_INLINE Vec broadcast(float value) { return {_mm512_set1_ps(value)}; }

ALWAYS_INLINE Vec load(const float* from) { return {_mm512_loadu_ps(from)}; }

ALWAYS_INLINE Vec load(const Float16* from) { return {_mm512_maskz_cvtph_ps(kAll, load_256(from))}; }

ALWAYS_INLINE Vec load(const Bfloat16* from) {
    return {_mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, load_256(from)), 16))};
}

ALWAYS_INLINE Vec load(const ShrunkE4m3* from) { return {_mm512_maskz_cvtph_ps(kAll, load_as_float16(from))}; }

ALWAYS_INLINE void store(float* to, Vec v) { _mm512_storeu_ps(to, v.all); }

ALWAYS_INLINE void store(Float16* to, Vec v) {
    store_256(to, _mm512_maskz_cvtps_ph(kAll, v.all, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE void store_truncated(uint32_t* to, Vec v) {
    _mm512_storeu_si512(to, _mm512_maskz_cvttps_epu32(kAll, v.all));
}

ALWAYS_INLINE Vec operator+(Vec a, Vec b) { return {a.all + b.all}; }
ALWAYS_INLINE Vec operator-(Vec a, Vec b) { return {a.all - b.all}; }
ALWAYS_INLINE Vec operator*(Vec a, Vec b) { return {a.all * b.all}; }
ALWAYS_INLINE Vec operator/(Vec a, Vec b) { return {a.all / b.all}; }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return {_mm512_maskz_max_ps(kAll, a.all, b.all)}; }
ALWAYS_INLINE Vec min(Vec a, Vec b) { return {_mm512_maskz_min_ps(kAll, a.all, b.all)}; }
ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }

ALWAYS_INLINE Vec low_bits_as_exponent(Vec v) {
    return {_mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAll, _mm512_castps_si512(v.all), 23))};
}

template <int Apart>
ALWAYS_INLINE Vec swapped(Vec v) {
    constexpr int kOrder = Apart == 8 || Apart == 2 ? 0b01001110 : 0b10110001;
    if (Apart >= 4) return {_mm512_maskz_shuffle_f32x4(kAll, v.all, v.all, kOrder)};
    return {_mm512_maskz_shuffle_ps(kAll, v.all, v.all, kOrder)};
}

ALWAYS_INLINE float first_lane(Vec v) { return v.all[0]; }

}  // namespace asyncllm::ASYNCLLM_ISA
