// Packed weights: filling them, looking rows up in them, and multiplying by them.
#pragma once

#include "linear.h"

namespace asyncllm::ASYNCLLM_ISA {

// The first weight of a row. The others follow, 16 apart.
template <class T>
T* matrix_row(const Matrix& matrix, int64_t row) {
    return static_cast<T*>(matrix.panels) + row / kLanes * matrix.inputs * kLanes + row % kLanes;
}

// Calls `use(rows, from)` for the rows that `op` brings to each panel, and where the first of them lies.
template <class T, class Use>
void for_source_panels(const Pack& op, const Step& step, Use use) {
    const int64_t first_panel = op.first_row / kLanes, end_row = op.first_row + step.rows;
    for_tiles(step, ceil_div(end_row, kLanes) - first_panel, [&](int64_t tile, int64_t) {
        const int64_t top = (first_panel + tile) * kLanes;
        const Range rows{std::max(top, op.first_row), std::min(top + kLanes, end_row)};
        use(rows, op.source + (rows.first - op.first_row) * op.matrix.inputs * sizeof(T));
    });
}

template <class T>
void pack(const Pack& op, const Step& step) {
    const int64_t inputs = op.matrix.inputs;
    for_source_panels<T>(op, step, [&](Range rows, const char* from) {
        T* to = matrix_row<T>(op.matrix, rows.first);
        for (int64_t k = 0; k < inputs; k += kLanes)
            transpose<sizeof(T)>(from + k * sizeof(T), inputs * sizeof(T), reinterpret_cast<char*>(to + k * kLanes),
                                 kLanes * sizeof(T), rows.size(), std::min(kLanes, inputs - k));
    });
}

inline int32_t token_of(const int32_t* tokens, const int32_t* drawn, int64_t row) {
    return tokens[row] < 0 ? std::max(drawn[~tokens[row]], 0) : tokens[row];
}

template <class ReadRow>
void look_up(const Embed& op, const Step& step, ReadRow read_row) {
    const int64_t width = op.table.inputs;
    for_rows(step, width, [&](int64_t row) {
        const int32_t token = token_of(op.tokens, op.drawn, row);
        float* out = op.out + row * width;
        if (token >= op.table.outputs) return std::fill(out, out + width, NAN);  // fails that sequence alone
        read_row(token, out);
        for (int64_t k = 0; k < width; ++k) out[k] *= float(op.scale);
    });
}

template <class T>
void embed(const Embed& op, const Step& step) {
    look_up(op, step, [&](int64_t token, float* out) {
        const T* weights = matrix_row<T>(op.table, token);
        for (int64_t k = 0; k < op.table.inputs; ++k) out[k] = widen(weights[k * kLanes]);
    });
}

template <class T>
struct FloatProduct {
    static constexpr int64_t kRowBytes = kLanes * sizeof(T);
    const Linear& op;

    Shape shape() const {
        const int64_t inputs = op.matrix.inputs;
        return {op, inputs * kRowBytes, inputs, inputs * int64_t(sizeof(float))};
    }

    template <int Rows, int Panels, class FetchAhead>
    NEVER_INLINE void tile(int64_t row, int64_t panel, FetchAhead fetch_ahead) const {
        const int64_t inputs = op.matrix.inputs;
        Vec sums[Rows][Panels];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p) sums[r][p] = broadcast(0);
        multiply_add(sums, op.x + row * inputs, inputs, matrix_row<T>(op.matrix, panel * kLanes), inputs,
                     [&](int64_t k) { fetch_ahead(k * kRowBytes); });
        write_tile(op, row, panel, sums);
    }
};

template <class T>
void linear(const Linear& op, const Step& step) {
    multiply(FloatProduct<T>{op}, step);
}

}  // namespace asyncllm::ASYNCLLM_ISA
