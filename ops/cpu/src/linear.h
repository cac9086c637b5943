// How a matrix product is cut into tiles, and how its weights are fetched ahead of the arithmetic.
//
// Each weight format supplies a Product, which has a `shape()`. Its `tile<Rows, Panels>(row, panel, fetch_ahead)`
// computes one tile, and calls `fetch_ahead(byte)` as it reads through a panel, at least once for each cache line.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

struct Shape {
    const Linear& op;
    int64_t panel_bytes, fetches_per_panel, row_bytes;

    int64_t panels() const { return ceil_div(op.matrix.outputs, kLanes); }
    const char* panel(int64_t index) const { return static_cast<const char*>(op.matrix.panels) + index * panel_bytes; }
};

// Adds the bias to a tile's results, and stores those that are within the matrix.
NEVER_INLINE inline void write_edge(const Linear& op, int64_t row, int64_t rows, int64_t panel, int64_t panels,
                                    const float* sums) {
    const int64_t outputs = op.matrix.outputs;
    for (float* out = op.out + row * op.out_width; rows > 0; --rows, out += op.out_width) {
        for (int64_t column = panel * kLanes; column < (panel + panels) * kLanes; column += kLanes, sums += kLanes) {
            const int64_t count = outputs - column;
            store(out + column, count, op.bias ? load(sums) + load(op.bias + column, count) : load(sums));
        }
    }
}

template <int Rows, int Panels>
ALWAYS_INLINE void write_tile(const Linear& op, int64_t row, int64_t panel, const Vec (&sums)[Rows][Panels]) {
    const int64_t width = op.out_width;
    if (op.bias || (panel + Panels) * kLanes > op.matrix.outputs) {
        float kept[Rows][Panels][kLanes];  // a copy, so that no register has to be saved across the call
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p) store(kept[r][p], sums[r][p]);
        return write_edge(op, row, Rows, panel, Panels, kept[0][0]);
    }
    float* out = op.out + row * width + panel * kLanes;
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
        store(out + r * width + p * kLanes, sums[r][p]);
}

// For so few rows that one tile holds them all. Each weight is read once, so memory bandwidth is the limit. A tile
// takes several panels at once, for independent sums and memory streams, unless this CPU reads one stream faster.
template <int Rows, class Product>
void stream_weights(const Product& product, const Step& step) {
    constexpr int kMostPanels = std::max(kTilePanels / Rows, 1);
    const bool one_stream = step.weight_streams == 1;
    const int64_t tile_panels = one_stream ? 1 : kMostPanels, bytes_in_flight = one_stream ? 8192 : 4096;
    const Shape shape = product.shape();
    const int64_t panels = shape.panels(), panel_bytes = shape.panel_bytes;
    const int64_t tiles = std::min(panels, round_up(ceil_div(panels, tile_panels), thread_count(step)));
    for_tiles(step, tiles, [&](int64_t tile, int64_t) {
        const Range own = even_part(panels, tiles, tile);
        const char* weights = shape.panel(own.first);
        with_constant<kMostPanels>(own.size(), [&](auto count) {
            constexpr int kPanels = decltype(count)::value;
            const int64_t lead = bytes_in_flight / kPanels;
            product.template tile<Rows, kPanels>(0, own.first, [weights, panel_bytes, lead](int64_t byte) {
                int64_t ahead = byte + lead;
                if (ahead >= panel_bytes) ahead += (kPanels - 1) * panel_bytes;  // on to the next tile's panels
                UNROLLED for (int p = 0; p < kPanels; ++p) prefetch(weights, ahead + p * panel_bytes);
            });
        });
    });
}

// For many rows, where arithmetic is the limit. A block of rows stays in the L2 cache while the weights pass by in
// bands of kFastPanels panels, and the fetching of the next band is spread evenly over the work on this one.
template <class Product>
void reuse_weights(const Product& product, const Step& step) {
    constexpr int64_t kBlockBytes = 224 << 10, kFewestBlockRows = 48;
    const Shape shape = product.shape();
    const int64_t bands = ceil_div(shape.panels(), kFastPanels), band_bytes = kFastPanels * shape.panel_bytes;
    const int64_t strips = ceil_div(step.rows, kFastRows), width = shape.op.out_width;
    const int64_t block_rows = std::max(kBlockBytes / shape.row_bytes, kFewestBlockRows);
    const int64_t blocks = ceil_div(strips, block_rows / kFastRows);
    const int64_t height = step.rows / strips, taller = step.rows % strips;  // keeps divisions out of the loop
    for_tiles(step, blocks * bands, [&](int64_t tile, int64_t) {
        const int64_t panel = tile % bands * kFastPanels;
        const int64_t panels = std::min<int64_t>(kFastPanels, shape.panels() - panel);
        const Range own = even_part(strips, blocks, tile / bands);
        const int64_t share = ceil_div(band_bytes, own.size()), pace = ceil_div(share, shape.fetches_per_panel);
        const char* next = shape.panel(panel + panels);
        for (int64_t strip = own.first; strip < own.end; ++strip) {
            const int64_t row = strip * height + std::min(strip, taller), rows = height + (strip < taller);
            for (int64_t r = row; r < row + rows; ++r)
                UNROLLED for (int p = 0; p < kFastPanels; ++p)
                    prefetch_for_writing(shape.op.out, (r * width + (panel + p) * kLanes) * sizeof(float));
            int64_t ahead = share * (strip - own.first);
            const auto fetch_ahead = [next, ahead, pace](int64_t) mutable { prefetch(next, ahead += pace); };
            with_constants<kFastRows, kFastPanels>(rows, panels, [&](auto tall, auto wide) {
                product.template tile<decltype(tall)::value, decltype(wide)::value>(row, panel, fetch_ahead);
            });
        }
    });
}

template <class Product>
void multiply(const Product& product, const Step& step) {
    if (step.rows > kFastRows) return reuse_weights(product, step);
    with_constant<kFastRows>(step.rows, [&](auto rows) { stream_weights<decltype(rows)::value>(product, step); });
}

}  // namespace asyncllm::ASYNCLLM_ISA
