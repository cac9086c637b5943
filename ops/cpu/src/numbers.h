// Scalar code that all instruction sets share. Narrowing to 16 bits rounds to the nearest value, with ties to even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // the same for a lambda
#define NEVER_INLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kLanes = 16;

struct Bfloat16 {
    uint16_t bits;
};

struct Float16 {
    uint16_t bits;
};

// An E4M3 float. Widening moves its bits into a float16, whose exponent has a bias that is 8 larger, and so gives
// 1/256 of its value. Its two codes for NaN become numbers.
struct ShrunkE4m3 {
    int8_t bits;
};

constexpr uint16_t kE4m3InFloat16 = 0xBFFF;  // clears the copy of the sign that lands in the exponent

template <class To, class From>
ALWAYS_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

ALWAYS_INLINE float widen(float value) { return value; }

ALWAYS_INLINE float widen(Bfloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

ALWAYS_INLINE float widen(Float16 value) {
    const uint32_t sign = uint32_t(value.bits & 0x8000) << 16, rest = uint32_t(value.bits & 0x7FFF) << 13;
    if (rest >= 0x1Fu << 23) return bit_cast<float>(sign | 0x7F800000 | rest);
    return bit_cast<float>(sign | bit_cast<uint32_t>(bit_cast<float>(rest) * 0x1p112f));
}

ALWAYS_INLINE float widen(ShrunkE4m3 value) { return widen(Float16{uint16_t(value.bits * 128 & kE4m3InFloat16)}); }

ALWAYS_INLINE void narrow(float value, float& to) { to = value; }

ALWAYS_INLINE void narrow(float value, Bfloat16& to) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    to.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

ALWAYS_INLINE void narrow(float value, Float16& to) {
    const float size = std::fabs(value);
    const uint32_t bits = bit_cast<uint32_t>(size);
    uint32_t rest;
    if (!(size < 65520.0f))
        rest = size != size ? 0x7E00 : 0x7C00;
    else if (size < 0x1p-14f)  // subnormal: 0.5f has the same last place, 2^-24, so adding it does the rounding
        rest = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
    else
        rest = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    to.bits = (bit_cast<uint32_t>(value) >> 16 & 0x8000) | rest;
}

ALWAYS_INLINE int32_t four_bytes(const void* from) {
    int32_t bits;
    std::memcpy(&bits, from, sizeof bits);
    return bits;
}

template <int Size>
void transpose_by_element(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t rows,
                          int64_t columns) {
    for (int64_t row = 0; row < rows; ++row)
        for (int64_t column = 0; column < columns; ++column)
            std::memcpy(to + column * to_stride + row * Size, from + row * from_stride + column * Size, Size);
}

}  // namespace asyncllm::ASYNCLLM_ISA
