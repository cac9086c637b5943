// How weights and activations become 8-bit integers, in groups of 32 inputs with a scale each.
//
// A group is first multiplied by a Hadamard matrix. That only scales dot products, and it spreads an outlier over all
// 32 values. Value i is then paired with value i + 16. The even pairs make one half of the group, the odd the other.
//
// Scales are chosen to bound each half's Euclidean length, so that by Cauchy-Schwarz the dot product of two halves
// fits in 16 bits. That lets a CPU without VNNI multiply and add 32 bytes in two instructions, where 32-bit sums would
// take three.
#pragma once

#include ASYNCLLM_DOTS_HEADER
#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kGroup = 2 * kLanes, kQuads = kGroup / 4;
// Rounding lengthens a half by at most 2. The weights get the larger share, as their errors matter more.
constexpr int kWeightLength = 222, kInputLength = 144;
static_assert((kWeightLength + 2) * (kInputLength + 2) <= INT16_MAX);

// A group of weights for each of 16 outputs. A panel is a run of these. Inputs are padded with zeros to whole groups.
struct WeightGroup {
    uint8_t quads[kQuads][kLanes][4];  // a quad is two pairs of values, each stored plus 128
    Bfloat16 scales[kLanes];
};

inline WeightGroup* int8_panel(const Matrix& matrix, int64_t panel) {
    return static_cast<WeightGroup*>(matrix.panels) + panel * ceil_div(matrix.inputs, kGroup);
}

// One group of a row of activations. A pair's magnitudes add up to at most 128, so that its product with any two
// bytes fits in 16 bits too.
struct InputGroup {
    int8_t quads[kQuads][4];
    GroupTerms terms;
};

struct Group {
    Vec firsts, seconds;
};

// The Walsh-Hadamard transform. It is its own inverse, except for a factor of 32.
ALWAYS_INLINE Group hadamard(Group group) {
    const auto within = [](Vec v) { return butterfly<1>(butterfly<2>(butterfly<4>(butterfly<8>(v)))); };
    return {within(group.firsts + group.seconds), within(group.firsts - group.seconds)};
}

ALWAYS_INLINE Group load_group(const float* from, int64_t count, float factor) {
    const Vec seconds = count > kLanes ? load(from + kLanes, count - kLanes) : broadcast(0);
    return hadamard({load(from, count) * broadcast(factor), seconds * broadcast(factor)});
}

// Lane 0 gets the sum of the even lanes, and lane 1 that of the odd.
ALWAYS_INLINE Vec sums_by_half(Vec v) {
    v = v + swapped<8>(v);
    v = v + swapped<4>(v);
    return v + swapped<2>(v);
}

ALWAYS_INLINE float longer_half_squared(Group group) {
    const Vec squares = sums_by_half(fma(group.firsts, group.firsts, group.seconds * group.seconds));
    return first_lane(max(squares, swapped<1>(squares)));
}

ALWAYS_INLINE Group rounded(Group group, float inverse_scale) {
    const Vec factor = broadcast(inverse_scale), rounder = broadcast(0x1.8p23f);
    return {fma(group.firsts, factor, rounder) - rounder, fma(group.seconds, factor, rounder) - rounder};
}

// Writes 16 pairs of bytes: each value plus 128, with the bits of `flip` inverted.
ALWAYS_INLINE void store_pairs(void* to, Group integers, uint16_t flip) {
    uint32_t wide[kLanes];
    uint16_t pairs[kLanes];
    store_truncated(wide, fma(integers.seconds, broadcast(256), integers.firsts + broadcast(0x8080)));
    for (int i = 0; i < kLanes; ++i) pairs[i] = wide[i] ^ flip;
    std::memcpy(to, pairs, sizeof pairs);
}

// Returns the scale, which is NaN if a weight is not finite.
inline Bfloat16 quantize_weights(const float* weights, void* pairs) {
    const Group group = load_group(weights, kGroup, 1);
    const float length = std::sqrt(longer_half_squared(group));
    const float largest = max_of(max(magnitude(group.firsts), magnitude(group.seconds)));
    if (!(length < kInfinity)) return {0x7FC0};
    // The scale has a floor, because the squares of still smaller weights would underflow in `length`.
    const float least = std::max({largest / 127, length / kWeightLength, 0x1p-50f});
    const Bfloat16 scale{uint16_t((bit_cast<uint32_t>(least) + 0xFFFF) >> 16)};
    store_pairs(pairs, rounded(group, 1 / widen(scale)), 0);
    return scale;
}

// Each stage runs over a batch of groups. Within one group every step waits for the last, which would idle the CPU.
constexpr int64_t kBatch = 32;

inline void quantize_groups(const float* x, int64_t inputs, float factor, InputGroup* groups) {
    const int64_t count = ceil_div(inputs, kGroup);
    Group values[kBatch];
    float pairs[kBatch], squares[kBatch], inverses[kBatch];
    int32_t steps[kBatch];
    for (int64_t g = 0; g < count; ++g) values[g] = load_group(x + g * kGroup, inputs - g * kGroup, factor);
    for (int64_t g = 0; g < count; ++g) {
        pairs[g] = max_of(magnitude(values[g].firsts) + magnitude(values[g].seconds));
        squares[g] = longer_half_squared(values[g]);
    }
    for (int64_t g = 0; g < count; ++g) {
        const float by_pair = pairs[g] * (1.0f / 127), by_length = std::sqrt(squares[g]) * (1.0f / kInputLength);
        steps[g] = std::max(int32_t(by_pair), int32_t(by_length)) + 1;
        inverses[g] = 1.0f / steps[g];
    }
    for (int64_t g = 0; g < count; ++g) {
        const Group integers = rounded(values[g], inverses[g]);
        store_pairs(groups[g].quads, integers, 0x8080);
        const Vec sums = sums_by_half(integers.firsts + integers.seconds);
        const int32_t halves[] = {int32_t(first_lane(sums)), int32_t(first_lane(swapped<1>(sums)))};
        groups[g].terms = BoundedDots::terms(halves, 128, steps[g]);
    }
}

// Returns what the row's sums must be multiplied by, which is NaN if an input is not finite.
inline float quantize_row(const float* x, int64_t inputs, InputGroup* groups) {
    Vec largest = broadcast(0x1p-100f), zeros = broadcast(0);
    for (int64_t i = 0; i < inputs; i += kLanes) {
        const Vec values = load(x + i, inputs - i);
        largest = max(magnitude(values), largest);
        zeros = zeros + (values - values);
    }
    if (sum_of(zeros) != 0) {
        std::fill_n(groups, ceil_div(inputs, kGroup), InputGroup{});
        return NAN;
    }
    // A transformed pair is at most 32 times the largest input, so no group needs more steps than 16 bits hold.
    const float step = max_of(largest) * (33.0f / 127 / INT16_MAX);
    for (int64_t i = 0; i < inputs; i += kBatch * kGroup)
        quantize_groups(x + i, std::min(inputs - i, kBatch * kGroup), 1 / step, groups + i / kGroup);
    return step / kGroup;
}

}  // namespace asyncllm::ASYNCLLM_ISA
