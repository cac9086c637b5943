// Weights as 8-bit integers, with a scale for each 64 inputs of an output, and products of them in integers.
//
// A row of activations becomes 16-bit integers with one scale. Without VNNI they multiply as fast as 8-bit ones would,
// and they keep the small values beside a row's outliers. Integer sums are exact, so they are the same in any order.
#pragma once

#include "matrix.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kGroup = 64, kGroupPairs = kGroup / 2;

// A panel is a run of these. Inputs are padded with zeros to whole groups.
struct Int8Group {
    int8_t pairs[kGroupPairs][kLanes][2];
    Bfloat16 scales[kLanes];
};

inline Int8Group* int8_panel(const Matrix& matrix, int64_t panel) {
    return static_cast<Int8Group*>(matrix.panels) + panel * ceil_div(matrix.inputs, kGroup);
}

// The largest magnitude, but large enough to divide by; NaN if a value is not finite.
inline float largest_of(const float* x, int64_t count) {
    Vec largest = broadcast(0x1p-100f), zeros = broadcast(0);
    for (int64_t i = 0; i < count; i += kLanes) {
        const Vec values = load(x + i, count - i);
        largest = max(max(values, broadcast(0) - values), largest);
        zeros = zeros + (values - values);
    }
    return sum_of(zeros) == 0 ? max_of(largest) : NAN;
}

// Adding this rounds to a whole number, and leaves it in the low bits.
template <class Integer>
void round_all(const float* x, int64_t count, float scale, Integer* out) {
    const float factor = 1 / scale;
    if (scale != scale) return void(std::fill(out, out + count, 0));
    for (int64_t i = 0; i < count; ++i) out[i] = Integer(bit_cast<uint32_t>(x[i] * factor + 0x1.8p23f));
}

template <class T>
void pack_int8(const Pack& op, const Step& step) {
    const int64_t inputs = op.matrix.inputs;
    for_source_panels<T>(op, step, [&](Range rows, const char* from) {
        Int8Group* group = int8_panel(op.matrix, rows.first / kLanes);
        const int64_t lane = rows.first % kLanes;
        for (int64_t k = 0; k < inputs; k += kGroup, ++group) {
            int8_t rounded[kLanes][kGroup];
            for (int64_t r = 0; r < rows.size(); ++r) {
                T stored[kGroup] = {};
                float weights[kGroup];
                std::memcpy(stored, from + (r * inputs + k) * sizeof(T), std::min(kGroup, inputs - k) * sizeof(T));
                for (int64_t i = 0; i < kGroup; i += kLanes) store(weights + i, load(stored + i));
                // Rounding the scale down makes a weight at most 127.49, which still rounds to 127.
                narrow(largest_of(weights, kGroup) / 127, group->scales[lane + r]);
                round_all(weights, kGroup, widen(group->scales[lane + r]), rounded[r]);
            }
            for (int64_t pair = 0; pair < kGroupPairs; pair += kLanes)
                transpose<2>(reinterpret_cast<char*>(rounded[0] + 2 * pair), kGroup,
                             reinterpret_cast<char*>(group->pairs[pair][lane]), 2 * kLanes, rows.size(), kLanes);
        }
    });
}

inline void embed_int8(const Embed& op, const Step& step) {
    look_up(op, step, [&](int64_t token, int64_t k) {
        const Int8Group& group = int8_panel(op.table, token / kLanes)[k / kGroup];
        return group.pairs[k % kGroup / 2][token % kLanes][k % 2] * widen(group.scales[token % kLanes]);
    });
}

struct Int8Product {
    static constexpr int64_t kRowBytes = 2 * kLanes;
    const LinearInt8& op;
    int64_t groups;

    const char* panels() const { return static_cast<const char*>(op.linear.matrix.panels); }
    int64_t rows_a_panel() const { return groups * (sizeof(Int8Group) / kRowBytes); }

    template <int Rows, int Panels, class FetchAhead>
    NEVER_INLINE void tile(int64_t row, int64_t panel, FetchAhead fetch_ahead) const {
        const int64_t count = groups, stride = count * kGroup;
        const Int8Group* group = int8_panel(op.linear.matrix, panel);
        const int16_t* x = op.integers + row * stride;
        alignas(64) float totals[Rows][Panels][kLanes];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
            store(totals[r][p], broadcast(0));
        for (int64_t g = 0, k = 0; g < count; ++g, ++group, x += kGroup) {
            Ints sums[Rows][Panels] = {};
            for (int64_t pair = 0; pair < kGroupPairs; ++pair) {
                fetch_ahead(k++);
                UNROLLED for (int p = 0; p < Panels; ++p) {
                    const Pairs weights = load_pairs(group[p * count].pairs[pair][0]);
                    UNROLLED for (int r = 0; r < Rows; ++r)
                        sums[r][p] = add_products(sums[r][p], weights, x + r * stride + 2 * pair);
                }
            }
            fetch_ahead(k++);
            UNROLLED for (int p = 0; p < Panels; ++p) {
                const Vec scales = load(group[p * count].scales);
                UNROLLED for (int r = 0; r < Rows; ++r)
                    store(totals[r][p], fma(to_floats(sums[r][p]), scales, load(totals[r][p])));
            }
        }
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
            store(totals[r][p], load(totals[r][p]) * broadcast(op.scales[row + r]));
        write_tile(op.linear, row, Rows, panel, Panels, totals[0][0]);
    }
};

inline void linear_int8(const LinearInt8& op, const Step& step) {
    const int64_t inputs = op.linear.matrix.inputs, padded = round_up(inputs, kGroup);
    for_rows(step, inputs, [&](int64_t row) {
        const float* x = op.linear.x + row * inputs;
        int16_t* integers = op.integers + row * padded;
        op.scales[row] = largest_of(x, inputs) / 32767;
        round_all(x, inputs, op.scales[row], integers);
        std::fill(integers + inputs, integers + padded, 0);
    });
    multiply(Int8Product{op, padded / kGroup}, op.linear.matrix.outputs, step);
}

}  // namespace asyncllm::ASYNCLLM_ISA
