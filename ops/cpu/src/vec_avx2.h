// Sixteen floats in two AVX2 registers. vec_portable.h says what each function does.
#pragma once

#include <immintrin.h>

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int kTileRows = 6, kTilePanels = 4;

struct Vec {
    __m256 low, high;
};

ALWAYS_INLINE __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i_u*>(from)); }

ALWAYS_INLINE void store_256(void* to, __m256i v) { _mm256_storeu_si256(static_cast<__m256i_u*>(to), v); }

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

ALWAYS_INLINE void store(float* to, Vec v) {
    _mm256_storeu_ps(to, v.low);
    _mm256_storeu_ps(to + 8, v.high);
}

ALWAYS_INLINE void store(Float16* to, Vec v) {
    constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
    store_256(to, _mm256_set_m128i(_mm256_cvtps_ph(v.high, kNearest), _mm256_cvtps_ph(v.low, kNearest)));
}

ALWAYS_INLINE void store(Bfloat16* to, Vec v) {
    float lanes[kLanes];
    store(lanes, v);
    for (int i = 0; i < kLanes; ++i) narrow(lanes[i], to[i]);
}

// 2^31 overflows to the "indefinite" integer, whose bits are the unsigned 2^31.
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

template <class Combine>
ALWAYS_INLINE float fold(Vec v, Combine combine) {
    v = combine(v, Vec{v.high, v.high});
    v = combine(v, Vec{_mm256_permute2f128_ps(v.low, v.low, 1), v.high});
    v = combine(v, Vec{_mm256_permute_ps(v.low, 0b01001110), v.high});
    v = combine(v, Vec{_mm256_permute_ps(v.low, 0b10110001), v.high});
    return _mm256_cvtss_f32(v.low);
}

// Each half of a register holds a row of its own small square, and rounds of interleaving transpose both squares.
template <int Size>
ALWAYS_INLINE void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride) {
    constexpr int kSide = 16 / Size;
    for (int row = 0; row < kLanes; row += 2 * kSide) {
        for (int column = 0; column < kLanes; column += kSide) {
            __m256i rows[kSide], mixed[kSide];
            UNROLLED for (int i = 0; i < kSide; ++i) {
                const char* upper = from + (row + i) * from_stride + column * Size;
                rows[i] = _mm256_set_m128i(load_128(upper + kSide * from_stride), load_128(upper));
            }
            UNROLLED for (int round = 0; round < (Size == 2 ? 3 : 2); ++round) {
                UNROLLED for (int i = 0; i < kSide / 2; ++i) {
                    const __m256i a = rows[i], b = rows[i + kSide / 2];
                    mixed[2 * i] = Size == 2 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpacklo_epi32(a, b);
                    mixed[2 * i + 1] = Size == 2 ? _mm256_unpackhi_epi16(a, b) : _mm256_unpackhi_epi32(a, b);
                }
                UNROLLED for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
            }
            UNROLLED for (int i = 0; i < kSide; ++i) store_256(to + (column + i) * to_stride + row * Size, rows[i]);
        }
    }
}

}  // namespace asyncllm::ASYNCLLM_ISA
