// The loops that the kernels of every weight format share, to fill a matrix and to look rows up in it.
#pragma once

#include "linear.h"

namespace asyncllm::ASYNCLLM_ISA {

// Calls `use(rows)` for each panel that gets some of the step's rows, which start at `first_row` of the matrix.
template <class Use>
void for_new_panels(int64_t first_row, const Step& step, Use use) {
    const int64_t first_panel = first_row / kLanes, end_row = first_row + step.rows;
    for_tiles(step, ceil_div(end_row, kLanes) - first_panel, [&](int64_t tile, int64_t) {
        const int64_t top = (first_panel + tile) * kLanes;
        use(Range{std::max(top, first_row), std::min(top + kLanes, end_row)});
    });
}

// The same for float weights, as `use(rows, from)`. `from` points to the first of those rows in the source.
template <class T, class Use>
void for_source_panels(const Pack& op, const Step& step, Use use) {
    for_new_panels(op.first_row, step, [&](Range rows) {
        use(rows, op.source + (rows.first - op.first_row) * op.matrix.inputs * sizeof(T));
    });
}

// A negative token refers to one that the previous step sampled. If that sampling failed, token 0 is used.
inline int32_t token_of(const int32_t* tokens, const int32_t* sampled, int64_t row) {
    return tokens[row] < 0 ? std::max(sampled[~tokens[row]], 0) : tokens[row];
}

template <class ReadRow>
void look_up(const Embed& op, const Step& step, ReadRow read_row) {
    const int64_t width = op.table.inputs;
    for_rows(step, width, [&](int64_t row) {
        const int32_t token = token_of(op.tokens, op.sampled, row);
        float* out = op.out + row * width;
        // A token outside the table gives NaN, which fails its own sequence and no other.
        if (token >= op.table.outputs) return std::fill(out, out + width, NAN);
        read_row(token, out);
        for (int64_t k = 0; k < width; ++k) out[k] *= float(op.scale);
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
