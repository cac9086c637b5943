// The LoRA ops, after Punica: each row is multiplied by the adapter in its own slot. Neighbouring rows of one slot are
// computed as a group, which shares the loads of the weights and changes no bit.
#pragma once

#include "matrix.h"

namespace asyncllm::ASYNCLLM_ISA {

// Returns 0 for a row without an adapter, which is left untouched.
inline int64_t rank_of(const Adapters& adapters, int64_t slot) {
    return slot < 0 || slot >= adapters.slots ? 0 : adapters.ranks[slot];
}

// Calls `use(rows, row, panels, rank)` for each group, with `rows` a compile-time constant.
template <class T, class Use>
void for_groups(const Step& step, const Adapters& adapters, const int32_t* slots, Use use) {
    const int64_t strips = std::max(ceil_div(step.rows, kTileRows), std::min(step.rows, 8 * thread_count(step)));
    for_tiles(step, strips, [&](int64_t strip, int64_t) {
        const Range own = even_part(step.rows, strips, strip);
        for (int64_t row = own.first, end; row < own.end; row = end) {
            for (end = row + 1; end < own.end && slots[end] == slots[row];) ++end;
            const int64_t rank = rank_of(adapters, slots[row]);
            if (rank == 0) continue;
            const T* panels = static_cast<const T*>(adapters.weights) + slots[row] * adapters.slot_elements;
            with_constant<kTileRows>(end - row, [&](auto rows) { use(rows, row, panels, rank); });
        }
    });
}

template <int Rows, class T>
NEVER_INLINE void multiply_panel(const float* x, int64_t x_stride, const T* panel, int64_t depth, float* results) {
    constexpr int64_t kBytesAhead = 2048;
    Vec sums[Rows][1];
    UNROLLED for (int r = 0; r < Rows; ++r) sums[r][0] = broadcast(0);
    multiply_add(sums, x, x_stride, panel, depth,
                 [panel](int64_t k) { prefetch(panel, k * kLanes * sizeof(T) + kBytesAhead); });
    UNROLLED for (int r = 0; r < Rows; ++r) store(results + r * kLanes, sums[r][0]);
}

template <class T>
void lora_shrink(const LoraShrink& op, const Step& step) {
    for_groups<T>(step, op.a, op.slots, [&](auto rows, int64_t row, const T* panels, int64_t rank) {
        float results[rows * kLanes];
        for (int64_t column = 0; column < rank; column += kLanes) {
            multiply_panel<rows>(op.x + row * op.inputs, op.inputs, panels + column * op.inputs, op.inputs, results);
            for (int64_t r = 0; r < rows; ++r)
                store(op.out + (row + r) * op.a.max_rank + column, load(results + r * kLanes) * broadcast(op.scale));
        }
    });
}

template <class T>
void lora_lookup(const LoraLookup& op, const Step& step) {
    for_rows(step, op.a.max_rank, [&](int64_t row) {
        const int64_t token = token_of(op.tokens, op.sampled, row);
        const int64_t rank = token < op.vocab ? rank_of(op.a, op.slots[row]) : 0;
        for (int64_t column = 0; column < rank; column += kLanes) {
            const T* slot = static_cast<const T*>(op.a.weights) + op.slots[row] * op.a.slot_elements;
            store(op.out + row * op.a.max_rank + column, load(slot + column * op.vocab + token * kLanes));
        }
    });
}

template <class T>
void lora_expand(const LoraExpand& op, const Step& step) {
    const int64_t columns = std::min(op.width - op.offset, op.outputs);
    for_groups<T>(step, op.b, op.slots, [&](auto rows, int64_t row, const T* panels, int64_t rank) {
        float results[rows * kLanes];
        for (int64_t column = 0; column < columns; column += kLanes) {
            multiply_panel<rows>(op.x + row * op.b.max_rank, op.b.max_rank, panels + column * rank, rank, results);
            for (int64_t r = 0; r < rows; ++r) {
                float* out = op.out + (row + r) * op.width + op.offset + column;
                const Vec product = load(results + r * kLanes);
                store(out, columns - column, op.add ? load(out, columns - column) + product : product);
            }
        }
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
