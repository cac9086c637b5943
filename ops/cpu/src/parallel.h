// Spreads an op's units of work (tiles) over the step's threads.
#pragma once

#include "abi.h"
#include "thread_pool.h"
#include "vec.h"

namespace asyncllm::ASYNCLLM_ISA {

struct Range {
    int64_t first, end;

    int64_t size() const { return end - first; }
};

// Part `index` of `total` things cut into `parts` of nearly equal size.
inline Range even_part(int64_t total, int64_t parts, int64_t index) {
    return {total * index / parts, total * (index + 1) / parts};
}

inline int64_t thread_count(const Step& step) { return step.pool ? step.pool->size() : 1; }

// Calls `work(tile, thread)` for each tile, and returns when all are done.
template <class Work>
void for_tiles(const Step& step, int64_t tiles, const Work& work) {
    const ThreadPool::Work call = [](const void* context, int64_t tile, int64_t thread) {
        (*static_cast<const Work*>(context))(tile, thread);
    };
    if (tiles > 1 && thread_count(step) > 1) return step.pool->run(tiles, call, &work);
    for (int64_t tile = 0; tile < tiles; ++tile) call(&work, tile, 0);
}

// Calls `work(row)` for each of the step's rows, in tiles large enough to be worth another thread's time.
template <class Work>
void for_rows(const Step& step, int64_t elements_per_row, const Work& work) {
    constexpr int64_t kTileElements = 4096;
    const int64_t tiles = std::min(step.rows, ceil_div(step.rows * elements_per_row, kTileElements));
    for_tiles(step, tiles, [&](int64_t tile, int64_t) {
        const Range rows = even_part(step.rows, tiles, tile);
        for (int64_t row = rows.first; row < rows.end; ++row) work(row);
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
