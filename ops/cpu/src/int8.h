// The kernels for weights that are kept as 8-bit integers. int8_format.h explains the format.
#pragma once

#include "int8_format.h"
#include "matrix.h"

namespace asyncllm::ASYNCLLM_ISA {

inline WeightGroup* int8_panel(const Matrix& matrix, int64_t panel) {
    return static_cast<WeightGroup*>(matrix.panels) + panel * ceil_div(matrix.inputs, kGroup);
}

template <class T>
void pack_int8(const Pack& op, const Step& step) {
    const int64_t inputs = op.matrix.inputs;
    for_source_panels<T>(op, step, [&](Range rows, const char* from) {
        for (int64_t row = rows.first; row < rows.end; ++row, from += inputs * sizeof(T)) {
            WeightGroup* group = int8_panel(op.matrix, row / kLanes);
            for (int64_t k = 0; k < inputs; k += kGroup, ++group) {
                T stored[kGroup] = {};
                float weights[kGroup];
                uint8_t quads[kQuads][4] = {};
                inputs - k >= kGroup ? std::memcpy(stored, from + k * sizeof(T), sizeof stored)
                                     : std::memcpy(stored, from + k * sizeof(T), (inputs - k) * sizeof(T));
                for (int64_t i = 0; i < kGroup; i += kLanes) store(weights + i, load(stored + i));
                group->scales[row % kLanes] = quantize_weights(weights, quads);
                for (int64_t quad = 0; quad < kQuads; ++quad)
                    std::memcpy(group->quads[quad][row % kLanes], quads[quad], 4);
            }
        }
    });
}

inline void embed_int8(const Embed& op, const Step& step) {
    look_up(op, step, [&](int64_t token, float* out) {
        const WeightGroup* group = int8_panel(op.table, token / kLanes);
        for (int64_t k = 0; k < op.table.inputs; k += kGroup, ++group) {
            float values[kGroup];
            for (int i = 0; i < kGroup; ++i)
                values[i % 2 * kLanes + i / 2] = group->quads[i / 4][token % kLanes][i % 4] - 128;
            const Group weights = load_group(values, kGroup, widen(group->scales[token % kLanes]) / kGroup);
            store(values, weights.firsts);
            store(values + kLanes, weights.seconds);
            std::copy_n(values, std::min(kGroup, op.table.inputs - k), out + k);
        }
    });
}

struct Int8Product {
    const Linear& op;
    const InputGroup* rows;
    int64_t groups;

    Shape shape() const {
        return {op, groups * int64_t(sizeof(WeightGroup)), groups * (kQuads + 1),
                groups * int64_t(sizeof(InputGroup))};
    }

    template <int Rows, int Panels, class FetchAhead>
    NEVER_INLINE void tile(int64_t row, int64_t panel, FetchAhead fetch_ahead) const {
        const int64_t count = groups;
        const WeightGroup* group = int8_panel(op.matrix, panel);
        const InputGroup* x = rows + row * count;
        alignas(64) float totals[Rows][Panels][kLanes];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
            store(totals[r][p], broadcast(0));
        for (int64_t g = 0; g < count; ++g, ++group, ++x) {
            Int16Sums sums[Rows][Panels];
            UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
                sums[r][p] = start_sums(x[r * count].starts);
            _Pragma("GCC unroll 1") for (int64_t quad = 0; quad < kQuads; ++quad) {
                fetch_ahead(g * sizeof *group + quad * sizeof group->quads[0]);
                UNROLLED for (int p = 0; p < Panels; ++p) {
                    const Quads weights = load_quads(group[p * count].quads[quad][0]);
                    UNROLLED for (int r = 0; r < Rows; ++r)
                        sums[r][p] = add_products(sums[r][p], weights, x[r * count].quads[quad]);
                }
            }
            fetch_ahead(g * sizeof *group + sizeof group->quads);
            UNROLLED for (int p = 0; p < Panels; ++p) {
                const Vec scales = load(group[p * count].scales);
                UNROLLED for (int r = 0; r < Rows; ++r)
                    store(totals[r][p], fma(sums_to_float(sums[r][p], x[r * count].steps), scales, load(totals[r][p])));
            }
        }
        Vec results[Rows][Panels];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
            results[r][p] = load(totals[r][p]) * broadcast(op.row_scales[row + r]);
        write_tile(op, row, panel, results);
    }
};

inline void linear_int8(const Linear& op, const Step& step) {
    const int64_t inputs = op.matrix.inputs, groups = ceil_div(inputs, kGroup);
    InputGroup* rows = static_cast<InputGroup*>(op.quantized_x);
    for_rows(step, 4 * inputs, [&](int64_t row) {
        op.row_scales[row] = quantize_row(op.x + row * inputs, inputs, rows + row * groups);
    });
    multiply(Int8Product{op, rows, groups}, step);
}

}  // namespace asyncllm::ASYNCLLM_ISA
