// Sixteen floats in plain C++. This defines the bits that every other vector header must give.
#pragma once

#include "numbers.h"

namespace asyncllm::ASYNCLLM_ISA {

// The largest tiles whose sums fit in registers: kTileRows rows by one panel, or one row by kTilePanels panels.
// Neither number changes a result.
constexpr int kTileRows = 4, kTilePanels = 4;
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

// The rest serves the int8 matmul (see int8_format.h).

// Each lane has two 16-bit sums, one for each half of a group of inputs. They wrap around on overflow.
struct Int16Sums {
    int16_t lanes[kLanes][2];
};

// Each lane has four 8-bit weights: a pair for each half.
struct Quads {
    uint8_t lanes[kLanes][4];
};

inline Int16Sums start_sums(const int16_t* starts) {
    Int16Sums sums;
    for (auto& lane : sums.lanes) std::memcpy(lane, starts, sizeof lane);
    return sums;
}

inline Quads load_quads(const uint8_t* from) {
    Quads quads;
    std::memcpy(&quads, from, sizeof quads);
    return quads;
}

// Adds to each sum the dot product of its pair of weights with the matching pair of the four inputs in `quad`.
// That dot product must fit in 16 bits.
inline Int16Sums add_products(Int16Sums sums, Quads weights, const int8_t* quad) {
    for (int i = 0; i < kLanes; ++i)
        for (int j = 0; j < 4; ++j) sums.lanes[i][j / 2] += weights.lanes[i][j] * quad[j];
    return sums;
}

inline Vec sums_to_float(Int16Sums sums, const int16_t* factors) {
    return by_lane([&](int i) { return float(sums.lanes[i][0] * factors[0] + sums.lanes[i][1] * factors[1]); });
}

}  // namespace asyncllm::ASYNCLLM_ISA
