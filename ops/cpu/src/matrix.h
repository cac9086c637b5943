// Packed weights: filling them, looking rows up in them, and multiplying by them.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

// The first weight of a row. The others follow, 16 apart.
template <class T>
T* matrix_row(const Matrix& matrix, int64_t row) {
    return static_cast<T*>(matrix.panels) + row / kLanes * matrix.inputs * kLanes + row % kLanes;
}

template <class T>
void pack(const Pack& op, const Step& step) {
    const int64_t inputs = op.matrix.inputs, row_bytes = inputs * sizeof(T), end_row = op.first_row + step.rows;
    const int64_t first_panel = op.first_row / kLanes;
    for_tiles(step, ceil_div(end_row, kLanes) - first_panel, [&](int64_t tile, int64_t) {
        const int64_t top = (first_panel + tile) * kLanes;
        const Range rows{std::max(top, op.first_row), std::min(top + kLanes, end_row)};
        const char* from = op.source + (rows.first - op.first_row) * row_bytes;
        T* to = matrix_row<T>(op.matrix, rows.first);
        for (int64_t k = 0; k < inputs; k += kLanes)
            transpose<sizeof(T)>(from + k * sizeof(T), row_bytes, reinterpret_cast<char*>(to + k * kLanes),
                                 kLanes * sizeof(T), rows.size(), std::min(kLanes, inputs - k));
    });
}

inline int32_t token_of(const int32_t* tokens, const int32_t* drawn, int64_t row) {
    return tokens[row] < 0 ? std::max(drawn[~tokens[row]], 0) : tokens[row];
}

template <class T>
void embed(const Embed& op, const Step& step) {
    const int64_t width = op.table.inputs;
    for_rows(step, width, [&](int64_t row) {
        const int32_t token = token_of(op.tokens, op.drawn, row);
        float* out = op.out + row * width;
        if (token >= op.table.outputs) return std::fill(out, out + width, NAN);  // fails that sequence alone
        const T* weights = matrix_row<T>(op.table, token);
        for (int64_t k = 0; k < width; ++k) out[k] = widen(weights[k * kLanes]) * float(op.scale);
    });
}

template <int Rows, int Panels, class T, class FetchAhead>
NEVER_INLINE void linear_tile(const Linear& op, int64_t row, int64_t panel, FetchAhead fetch_ahead) {
    const int64_t inputs = op.matrix.inputs, outputs = op.matrix.outputs;
    Vec sums[Rows][Panels];
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p) sums[r][p] = broadcast(0);
    multiply_add(sums, op.x + row * inputs, inputs, matrix_row<T>(op.matrix, panel * kLanes), inputs, fetch_ahead);

    // Through memory, so that no sum is live across the calls that a ragged edge makes.
    float results[Rows][Panels][kLanes];
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p) store(results[r][p], sums[r][p]);
    _Pragma("GCC unroll 1") for (int i = 0; i < Rows * Panels; ++i) {
        const int64_t column = (panel + i % Panels) * kLanes, count = outputs - column;
        const Vec sum = load(results[i / Panels][i % Panels]);
        float* out = op.out + (row + i / Panels) * outputs + column;
        store(out, count, op.bias ? sum + load(op.bias + column, count) : sum);
    }
}

// So few rows that each weight is used in one pass: memory is the limit. Panels are taken several at once, which
// gives enough independent sums and memory streams.
template <int Rows, class T>
void stream_weights(const Linear& op, const Step& step) {
    constexpr int kMostPanels = std::max(kTilePanels / Rows, 1);
    constexpr int64_t kRowBytes = kLanes * sizeof(T), kBytesInFlight = 4096;
    const int64_t panels = ceil_div(op.matrix.outputs, kLanes), panel_bytes = op.matrix.inputs * kRowBytes;
    const int64_t tiles = std::min(panels, round_up(ceil_div(panels, kMostPanels), thread_count(step)));
    for_tiles(step, tiles, [&](int64_t tile, int64_t) {
        const Range own = even_part(panels, tiles, tile);
        const T* weights = matrix_row<T>(op.matrix, own.first * kLanes);
        with_constant<kMostPanels>(own.size(), [&](auto count) {
            constexpr int kPanels = decltype(count)::value;
            linear_tile<Rows, kPanels, T>(op, 0, own.first, [weights, panel_bytes](int64_t k) {
                int64_t ahead = k * kRowBytes + kBytesInFlight / kPanels;
                if (ahead >= panel_bytes) ahead += (kPanels - 1) * panel_bytes;  // on to the next tile's panels
                UNROLLED for (int p = 0; p < kPanels; ++p) prefetch(weights, ahead + p * panel_bytes);
            });
        });
    });
}

// Arithmetic is the limit. A block of rows stays in the L2 cache while the panels pass by, and the fetching of the
// next panel is spread evenly over the work on this one.
template <class T>
void reuse_weights(const Linear& op, const Step& step) {
    constexpr int64_t kBlockBytes = 224 << 10, kFewestBlockRows = 48;
    const int64_t inputs = op.matrix.inputs, panel_bytes = inputs * kLanes * sizeof(T);
    const int64_t panels = ceil_div(op.matrix.outputs, kLanes), strips = ceil_div(step.rows, kTileRows);
    const int64_t block_rows = std::max(kBlockBytes / (inputs * int64_t(sizeof(float))), kFewestBlockRows);
    const int64_t blocks = ceil_div(strips, block_rows / kTileRows);
    for_tiles(step, blocks * panels, [&](int64_t tile, int64_t) {
        const int64_t panel = tile % panels;
        const Range own = even_part(strips, blocks, tile / panels);
        const T* weights = matrix_row<T>(op.matrix, panel * kLanes);
        const int64_t pace = ceil_div(kLanes * sizeof(T), own.size());
        for (int64_t strip = own.first; strip < own.end; ++strip) {
            const Range rows = even_part(step.rows, strips, strip);
            int64_t ahead = panel_bytes + panel_bytes * (strip - own.first) / own.size();
            const auto fetch_ahead = [weights, ahead, pace](int64_t) mutable { prefetch(weights, ahead += pace); };
            with_constant<kTileRows>(rows.size(), [&](auto count) {
                linear_tile<decltype(count)::value, 1, T>(op, rows.first, panel, fetch_ahead);
            });
        }
    });
}

template <class T>
void linear(const Linear& op, const Step& step) {
    if (step.rows > kTileRows) return reuse_weights<T>(op, step);
    with_constant<kTileRows>(step.rows, [&](auto rows) { stream_weights<decltype(rows)::value, T>(op, step); });
}

}  // namespace asyncllm::ASYNCLLM_ISA
