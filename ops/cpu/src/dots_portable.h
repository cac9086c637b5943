// Dot products of quantized weights with rounded activations, in plain C++. This defines the bits that every other
// `dots_` header must give. The sums are exact integers, so each may add them in any order and width.
#pragma once

#include "words.h"

// Unrolling these loops over sixteen scalar lanes would take most of the library's build time.
#define UNROLLED_OPERANDS _Pragma("GCC unroll 1")

namespace asyncllm::ASYNCLLM_ISA {

// Up to this many rows, codes are unpacked in registers. For more, it pays to unpack them once into the L1 cache.
constexpr int kFewRows = 1;
// The most queries that attention over 8-bit KV takes at once. It changes no result.
constexpr int kScaledRows = 1;
// How far the int8 product unrolls its loop over a group.
constexpr int kUnrolledQuads = 1;

// The low half of each word is a float16.
NEVER_INLINE inline Vec low_halves_to_float(Words words) {
    uint32_t lanes[kLanes];
    store(lanes, words);
    return by_lane([&](int i) { return widen(Float16{uint16_t(lanes[i])}); });
}

// Replaces each byte, which is below 16, by its entry in the table.
NEVER_INLINE inline Words look_up_bytes(const uint8_t* table, Words indices) {
    uint8_t bytes[sizeof indices];
    std::memcpy(bytes, &indices, sizeof bytes);
    for (uint8_t& byte : bytes) byte = table[byte];
    std::memcpy(&indices, bytes, sizeof bytes);
    return indices;
}

// A sum for each of 16 outputs, over one group of inputs. It multiplies `code - centre` by inputs of a byte each.
template <class Byte>
struct ByteDots {
    using Input = Byte;
    static constexpr int kOperands = 1;  // how many calls of `add` a quad takes
    int32_t sums[kLanes];

    // `sums` are of the group's inputs: of the first two of every quad, and of the last two.
    static GroupTerms terms(const int32_t* sums, int centre, int step) { return {-centre * (sums[0] + sums[1]), step}; }

    static Words operand(Words quad, int) { return quad; }

    void start(int32_t first) { std::fill_n(sums, kLanes, first); }

    // Reads four bytes of `x`.
    NEVER_INLINE void add(Words operand, const Input* x) {
        uint8_t codes[kLanes][4];
        std::memcpy(codes, &operand, sizeof codes);
        for (int i = 0; i < kLanes; ++i)
            for (int j = 0; j < 4; ++j) sums[i] += codes[i][j] * x[j];
    }

    // The sums times the step, rounded once.
    NEVER_INLINE Vec finish(int32_t step) const {
        return by_lane([&](int i) { return float(sums[i]) * float(step); });
    }
};

// These take inputs from -127 to 127, and may assume codes of at most 5 bits in a group of 32, or 6 bits in one of 16.
using NarrowDots = ByteDots<int8_t>;
// These take codes of 8 bits, with a centre of 128.
using WideDots = ByteDots<int8_t>;
// So do these, but they may assume the bounds that int8_format.h puts on products and sums.
using BoundedDots = ByteDots<int8_t>;
// These take the same codes, and inputs from 0 to 255.
using UnsignedDots = ByteDots<uint8_t>;

}  // namespace asyncllm::ASYNCLLM_ISA
