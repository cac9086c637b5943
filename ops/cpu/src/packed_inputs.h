// Rounds activations to 8 bits for a product with quantized weights, in groups of 16 or 32 with a scale each.
//
// A group's scale is a whole multiple, its step, of one small scale for the row. So an integer multiply applies it.
#pragma once

#include "packed_format.h"

namespace asyncllm::ASYNCLLM_ISA {

// The activations of one row that meet one block of weights.
template <class Dots, int GroupInputs>
struct InputBlock {
    static constexpr int kGroups = kBlockInputs / GroupInputs;
    typename Dots::Input values[kGroups][GroupInputs];
    GroupTerms terms[kGroups];
    float sums[kGroups];  // of each group's values, times its step
};

// The scale of a row's steps, such that no step exceeds 15 bits. It is NaN if an input is not finite.
inline float row_scale(const float* x, int64_t inputs) {
    Vec largest = broadcast(0x1p-100f), zeros = broadcast(0);
    for (int64_t i = 0; i < inputs; i += kLanes) {
        const Vec values = load(x + i, inputs - i);
        largest = max(magnitude(values), largest);
        zeros = zeros + (values - values);
    }
    return sum_of(zeros) != 0 ? NAN : max_of(largest) * (1.0f / 127 / (INT16_MAX - 1));
}

// `x` has a whole block. Each stage runs over all its groups, since within one group every step waits for the last.
template <class Dots, int GroupInputs>
void round_block(const float* x, float scale, int centre, InputBlock<Dots, GroupInputs>& block) {
    constexpr int kGroups = kBlockInputs / GroupInputs;
    float largest[kGroups], inverses[kGroups];
    int32_t steps[kGroups], integers[kGroups][GroupInputs];
    const float inverse_scale = 1 / scale;
    for (int g = 0; g < kGroups; ++g) {
        const float* group = x + g * GroupInputs;
        largest[g] = max_of(max(magnitude(load(group)), magnitude(load(group + GroupInputs - kLanes))));
    }
    for (int g = 0; g < kGroups; ++g) {
        steps[g] = int32_t(largest[g] * inverse_scale * (1.0f / 127)) + 1;
        inverses[g] = inverse_scale / steps[g];
    }
    for (int g = 0; g < kGroups; ++g) {
        const Vec rounder = broadcast(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
        Vec sum = broadcast(0);
        UNROLLED for (int i = 0; i < GroupInputs; i += kLanes) {
            const Vec rounded = fma(load(x + g * GroupInputs + i), broadcast(inverses[g]), rounder);
            store(reinterpret_cast<uint32_t*>(integers[g] + i), as_words(rounded));
            sum = sum + (rounded - rounder);
        }
        sum = sum + swapped<8>(sum);
        sum = sum + swapped<4>(sum);
        sum = sum + swapped<1>(sum);
        const int32_t by_half[] = {int32_t(first_lane(sum)), int32_t(first_lane(swapped<2>(sum)))};
        block.terms[g] = Dots::terms(by_half, centre, steps[g]);
        block.sums[g] = float(by_half[0] + by_half[1]) * float(steps[g]);
    }
    for (int g = 0; g < kGroups; ++g)
        for (int i = 0; i < GroupInputs; ++i) block.values[g][i] = typename Dots::Input(integers[g][i]);
}

// Fills one row's blocks, which lie `stride` apart. Returns what the row's products must be multiplied by.
template <class Dots, int GroupInputs>
float prepare_row(const float* x, const Matrix& matrix, int centre, InputBlock<Dots, GroupInputs>* block,
                  int64_t stride) {
    constexpr bool kRounds = !std::is_same_v<Dots, FloatDots>;
    const float scale = kRounds ? row_scale(x, matrix.inputs) : 1;
    const bool is_finite = scale == scale;  // if not, the row counts as zeros, and its scale makes its products NaN
    for (int64_t first = 0; first < matrix.inputs; first += kBlockInputs) {
        auto& own = block[first / kBlockInputs * stride];
        for (int64_t byte = 0; byte < int64_t(sizeof own) + kLineBytes; byte += kLineBytes)
            prefetch(&own, 2 * stride * sizeof own + byte);  // the blocks lie too far apart for the CPU to foresee
        const int64_t count = is_finite ? std::min(kBlockInputs, matrix.inputs - first) : 0;
        const float* values = x + first;
        float gathered[kBlockInputs];
        if (matrix.input_order || count < kBlockInputs) {
            for (int64_t i = 0; i < count; ++i) gathered[i] = x[input_of(matrix, first + i)];
            std::fill(gathered + count, gathered + kBlockInputs, 0);
            values = gathered;
        }
        if constexpr (kRounds)
            round_block(values, is_finite ? scale : 1, centre, own);
        else
            std::memcpy(own.values, values, sizeof own.values);
    }
    return scale;
}

}  // namespace asyncllm::ASYNCLLM_ISA
