// The product with weights that are kept as 8-bit integers. int8_format.h explains the format.
#pragma once

#include "int8_format.h"
#include "linear.h"

namespace asyncllm::ASYNCLLM_ISA {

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
            BoundedDots dots[Rows][Panels];
            UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
                dots[r][p].start(x[r * count].terms.start);
            _Pragma("GCC unroll kUnrolledQuads") for (int64_t quad = 0; quad < kQuads; ++quad) {
                fetch_ahead(g * sizeof *group + quad * sizeof group->quads[0]);
                UNROLLED for (int p = 0; p < Panels; ++p) {
                    const auto* codes = reinterpret_cast<const uint32_t*>(group[p * count].quads[quad]);
                    const Words weights = BoundedDots::operand(load_words(codes), 0);
                    UNROLLED for (int r = 0; r < Rows; ++r) dots[r][p].add(weights, x[r * count].quads[quad]);
                }
            }
            fetch_ahead(g * sizeof *group + sizeof group->quads);
            UNROLLED for (int p = 0; p < Panels; ++p) {
                const Vec scales = load(group[p * count].scales);
                UNROLLED for (int r = 0; r < Rows; ++r)
                    store(totals[r][p], fma(dots[r][p].finish(x[r * count].terms.step), scales, load(totals[r][p])));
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
