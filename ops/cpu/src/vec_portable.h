// Sixteen floats in plain C++. This defines the bits that every other vector header must give.
#pragma once

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

// How many sums fit in registers: rows for one panel, and panels for one row. Neither changes a result.
constexpr int kTileRows = 4, kTilePanels = 4;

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

// For values from 0 to 2^31.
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

// Combines lanes 8 apart, then 4, 2 and 1.
template <class Combine>
float fold(Vec v, Combine combine) {
    for (int apart = kLanes / 2; apart > 0; apart /= 2)
        v = combine(v, by_lane([&](int i) { return v.lanes[i ^ apart]; }));
    return v.lanes[0];
}

// 16 by 16 elements of `Size` bytes, at any alignment. Strides are in bytes.
template <int Size>
void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride) {
    transpose_by_element<Size>(from, from_stride, to, to_stride, kLanes, kLanes);
}

struct Ints {
    int32_t lanes[kLanes];
};

struct Pairs {
    int8_t lanes[kLanes][2];
};

inline Pairs load_pairs(const int8_t* from) {
    Pairs pairs;
    std::memcpy(&pairs, from, sizeof pairs);
    return pairs;
}

// Adds to each lane the dot product of its two weights with `pair`.
inline Ints add_products(Ints sums, Pairs weights, const int16_t* pair) {
    for (int i = 0; i < kLanes; ++i) sums.lanes[i] += weights.lanes[i][0] * pair[0] + weights.lanes[i][1] * pair[1];
    return sums;
}

inline Vec to_floats(Ints v) {
    return by_lane([&](int i) { return float(v.lanes[i]); });
}

}  // namespace asyncllm::ASYNCLLM_ISA
