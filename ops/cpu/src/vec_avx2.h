// Sixteen floats in two AVX2 registers. vec_portable.h says what each function does.
#pragma once

#include "transpose_avx2.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int kTileRows = 6, kTilePanels = 4, kRegisterBytes = 32;
constexpr int kFastRows = 6, kFastPanels = 1;

struct Vec {
    __m256 low, high;
};

ALWAYS_INLINE Vec broadcast(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }

ALWAYS_INLINE Vec load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }

ALWAYS_INLINE Vec load(const Float16* from) {
    return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}

// A broadcast from memory is only a load, so this takes one vector instruction where extending and shifting take two.
ALWAYS_INLINE __m256 widen_eight(const Bfloat16* from) {
    const __m256i to_high_halves = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080,
                                                     0x0B0A8080, 0x0D0C8080, 0x0F0E8080);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(from)), to_high_halves));
}

ALWAYS_INLINE Vec load(const Bfloat16* from) { return {widen_eight(from), widen_eight(from + 8)}; }

ALWAYS_INLINE Vec load(const ShrunkE4m3* from) {
    const __m256i halves = load_as_float16(from);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

ALWAYS_INLINE void store(float* to, Vec v) {
    _mm256_storeu_ps(to, v.low);
    _mm256_storeu_ps(to + 8, v.high);
}

ALWAYS_INLINE void store(Float16* to, Vec v) {
    constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
    store_256(to, _mm256_set_m128i(_mm256_cvtps_ph(v.high, kNearest), _mm256_cvtps_ph(v.low, kNearest)));
}

// The conversion is signed, so 2^31 overflows. But overflow gives 0x80000000, which is the right unsigned result.
ALWAYS_INLINE void store_truncated(uint32_t* to, Vec v) {
    store_256(to, _mm256_cvttps_epi32(v.low));
    store_256(to + 8, _mm256_cvttps_epi32(v.high));
}

ALWAYS_INLINE Vec operator+(Vec a, Vec b) { return {a.low + b.low, a.high + b.high}; }
ALWAYS_INLINE Vec operator-(Vec a, Vec b) { return {a.low - b.low, a.high - b.high}; }
ALWAYS_INLINE Vec operator*(Vec a, Vec b) { return {a.low * b.low, a.high * b.high}; }
ALWAYS_INLINE Vec operator/(Vec a, Vec b) { return {a.low / b.low, a.high / b.high}; }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)}; }
ALWAYS_INLINE Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)}; }

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
    return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

ALWAYS_INLINE Vec low_bits_as_exponent(Vec v) {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v.low), 23)),
            _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v.high), 23))};
}

template <int Apart>
ALWAYS_INLINE Vec swapped(Vec v) {
    const auto within = [](__m256 half) {
        if (Apart == 4) return _mm256_permute2f128_ps(half, half, 1);
        return Apart == 2 ? _mm256_permute_ps(half, 0b01001110) : _mm256_permute_ps(half, 0b10110001);
    };
    return Apart == 8 ? Vec{v.high, v.low} : Vec{within(v.low), within(v.high)};
}

ALWAYS_INLINE float first_lane(Vec v) { return _mm256_cvtss_f32(v.low); }

}  // namespace asyncllm::ASYNCLLM_ISA
