// How a matrix product is cut into tiles, and how its weights are fetched ahead of the arithmetic.
//
// A Product has `rows_a_panel()` runs of `kRowBytes` in each panel, one panel after another from `panels()`. Its
// `tile<Rows, Panels>(row, panel, fetch_ahead)` computes one tile, and calls `fetch_ahead(k)` as it reads run k.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

// Adds the bias to a tile's results, and stores those that are within the matrix.
inline void write_tile(const Linear& op, int64_t row, int64_t rows, int64_t panel, int64_t panels, const float* sums) {
    const int64_t outputs = op.matrix.outputs;
    for (float* out = op.out + row * outputs; rows > 0; --rows, out += outputs) {
        for (int64_t column = panel * kLanes; column < (panel + panels) * kLanes; column += kLanes, sums += kLanes) {
            const int64_t count = outputs - column;
            store(out + column, count, op.bias ? load(sums) + load(op.bias + column, count) : load(sums));
        }
    }
}

// So few rows that each weight is used in one pass: memory is the limit. Panels are taken several at once, which
// gives enough independent sums and memory streams.
template <int Rows, class Product>
void stream_weights(const Product& product, int64_t panels, const Step& step) {
    constexpr int kMostPanels = std::max(kTilePanels / Rows, 1);
    constexpr int64_t kBytesInFlight = 4096;
    const int64_t panel_bytes = product.rows_a_panel() * Product::kRowBytes;
    const int64_t tiles = std::min(panels, round_up(ceil_div(panels, kMostPanels), thread_count(step)));
    for_tiles(step, tiles, [&](int64_t tile, int64_t) {
        const Range own = even_part(panels, tiles, tile);
        const char* weights = product.panels() + own.first * panel_bytes;
        with_constant<kMostPanels>(own.size(), [&](auto count) {
            constexpr int kPanels = decltype(count)::value;
            product.template tile<Rows, kPanels>(0, own.first, [weights, panel_bytes](int64_t k) {
                int64_t ahead = k * Product::kRowBytes + kBytesInFlight / kPanels;
                if (ahead >= panel_bytes) ahead += (kPanels - 1) * panel_bytes;  // on to the next tile's panels
                UNROLLED for (int p = 0; p < kPanels; ++p) prefetch(weights, ahead + p * panel_bytes);
            });
        });
    });
}

// Arithmetic is the limit. A block of rows stays in the L2 cache while the panels pass by, and the fetching of the
// next panel is spread evenly over the work on this one.
template <class Product>
void reuse_weights(const Product& product, int64_t panels, const Step& step) {
    constexpr int64_t kBlockBytes = 224 << 10, kFewestBlockRows = 48;
    const int64_t panel_bytes = product.rows_a_panel() * Product::kRowBytes, strips = ceil_div(step.rows, kTileRows);
    const int64_t block_rows = std::max(kBlockBytes / (product.rows_a_panel() * 4), kFewestBlockRows);
    const int64_t blocks = ceil_div(strips, block_rows / kTileRows);
    for_tiles(step, blocks * panels, [&](int64_t tile, int64_t) {
        const int64_t panel = tile % panels;
        const Range own = even_part(strips, blocks, tile / panels);
        const char* weights = product.panels() + panel * panel_bytes;
        const int64_t pace = ceil_div(Product::kRowBytes, own.size());
        for (int64_t strip = own.first; strip < own.end; ++strip) {
            const Range rows = even_part(step.rows, strips, strip);
            int64_t ahead = panel_bytes + panel_bytes * (strip - own.first) / own.size();
            const auto fetch_ahead = [weights, ahead, pace](int64_t) mutable { prefetch(weights, ahead += pace); };
            with_constant<kTileRows>(rows.size(), [&](auto count) {
                product.template tile<decltype(count)::value, 1>(rows.first, panel, fetch_ahead);
            });
        }
    });
}

template <class Product>
void multiply(const Product& product, int64_t outputs, const Step& step) {
    const int64_t panels = ceil_div(outputs, kLanes);
    if (step.rows > kTileRows) return reuse_weights(product, panels, step);
    with_constant<kTileRows>(step.rows, [&](auto rows) { stream_weights<decltype(rows)::value>(product, panels, step); });
}

}  // namespace asyncllm::ASYNCLLM_ISA
