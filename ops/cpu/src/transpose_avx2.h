// The 16 by 16 transposition, and the loads, that both x86 vector headers use.
#pragma once

#include <immintrin.h>

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

ALWAYS_INLINE __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i_u*>(from)); }

ALWAYS_INLINE __m256i load_256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i_u*>(from)); }

ALWAYS_INLINE void store_256(void* to, __m256i v) { _mm256_storeu_si256(static_cast<__m256i_u*>(to), v); }

ALWAYS_INLINE __m256i load_as_float16(const ShrunkE4m3* from) {
    return _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7) & _mm256_set1_epi16(int16_t(kE4m3InFloat16));
}

// Works on two squares of kSide by kSide elements at a time, one in each 128-bit half of the registers. A few rounds of
// interleaving the rows transpose both.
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
