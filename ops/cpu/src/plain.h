// The kernels for weights that are kept as floats. A panel is [inputs][16], so one load serves 16 outputs.
#pragma once

#include "matrix.h"

namespace asyncllm::ASYNCLLM_ISA {

// Points to the first weight of a row. The row's other weights follow, 16 elements apart.
template <class T>
T* matrix_row(const Matrix& matrix, int64_t row) {
    return static_cast<T*>(matrix.panels) + row / kLanes * matrix.inputs * kLanes + row % kLanes;
}

template <class T>
void pack_plain(const Pack& op, const Step& step) {
    const int64_t inputs = op.matrix.inputs;
    for_source_panels<T>(op, step, [&](Range rows, const char* from) {
        T* to = matrix_row<T>(op.matrix, rows.first);
        for (int64_t k = 0; k < inputs; k += kLanes)
            transpose<sizeof(T)>(from + k * sizeof(T), inputs * sizeof(T), reinterpret_cast<char*>(to + k * kLanes),
                                 kLanes * sizeof(T), rows.size(), std::min(kLanes, inputs - k));
    });
}

template <class T>
void embed_plain(const Embed& op, const Step& step) {
    look_up(op, step, [&](int64_t token, float* out) {
        const T* weights = matrix_row<T>(op.table, token);
        for (int64_t k = 0; k < op.table.inputs; ++k) out[k] = widen(weights[k * kLanes]);
    });
}

template <class T>
struct PlainProduct {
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
void linear_plain(const Linear& op, const Step& step) {
    multiply(PlainProduct<T>{op}, step);
}

}  // namespace asyncllm::ASYNCLLM_ISA
