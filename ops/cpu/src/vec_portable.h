// Sixteen floats in plain C++. This defines the bits that every other vector header must give.
#pragma once

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

// The largest tiles whose sums fit in registers: kTileRows rows by one panel, or one row by kTilePanels panels.
// No tile's shape changes a result.
constexpr int kTileRows = 4, kTilePanels = 4;
// The tile that does the most arithmetic in a second. With more panels, each input that is loaded serves more sums.
constexpr int kFastRows = 4, kFastPanels = 1;
constexpr int kRegisterBytes = 16;

struct Vec {
    float lanes[kLanes];
};

template <class Lane>
ALWAYS_INLINE Vec by_lane(Lane lane) {
    Vec v;
    for (int i = 0; i < kLanes; ++i) v.lanes[i] = lane(i);
    return v;
}

inline Vec broadcast(float value) {
    return by_lane([&](int) { return value; });
}

template <class T>
Vec load(const T* from) {
    return by_lane([&](int i) { return widen(from[i]); });
}

template <class T>
void store(T* to, Vec v) {
    for (int i = 0; i < kLanes; ++i) narrow(v.lanes[i], to[i]);
}

// Rounds toward zero. The values must be from 0 to 2^31.
inline void store_truncated(uint32_t* to, Vec v) {
    for (int i = 0; i < kLanes; ++i) to[i] = uint32_t(v.lanes[i]);
}

inline Vec operator+(Vec a, Vec b) {
    return by_lane([&](int i) { return a.lanes[i] + b.lanes[i]; });
}

inline Vec operator-(Vec a, Vec b) {
    return by_lane([&](int i) { return a.lanes[i] - b.lanes[i]; });
}

inline Vec operator*(Vec a, Vec b) {
    return by_lane([&](int i) { return a.lanes[i] * b.lanes[i]; });
}

inline Vec operator/(Vec a, Vec b) {
    return by_lane([&](int i) { return a.lanes[i] / b.lanes[i]; });
}

inline Vec fma(Vec a, Vec b, Vec c) {
    return by_lane([&](int i) { return std::fma(a.lanes[i], b.lanes[i], c.lanes[i]); });
}

// If either is NaN, `max` and `min` give `b`.
inline Vec max(Vec a, Vec b) {
    return by_lane([&](int i) { return a.lanes[i] > b.lanes[i] ? a.lanes[i] : b.lanes[i]; });
}

inline Vec min(Vec a, Vec b) {
    return by_lane([&](int i) { return a.lanes[i] < b.lanes[i] ? a.lanes[i] : b.lanes[i]; });
}

inline Vec low_bits_as_exponent(Vec v) {
    return by_lane([&](int i) { return bit_cast<float>(bit_cast<uint32_t>(v.lanes[i]) << 23); });
}

// Lane i trades places with lane i ^ Apart.
template <int Apart>
Vec swapped(Vec v) {
    return by_lane([&](int i) { return v.lanes[i ^ Apart]; });
}

inline float first_lane(Vec v) { return v.lanes[0]; }

// Transposes 16 by 16 elements of `Size` bytes, at any alignment. Strides are in bytes.
template <int Size>
void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride) {
    transpose_by_element<Size>(from, from_stride, to, to_stride, kLanes, kLanes);
}

}  // namespace asyncllm::ASYNCLLM_ISA
