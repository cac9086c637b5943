// The ops that carry a state along each sequence: the short convolution and Gated DeltaNet.
//
// A thread copies a small part of one state to its stack, takes it through all of the sequence's rows there, and copies
// it back. Prefill is that same loop, row after row, so a token gets the same bits however the steps are cut.
#pragma once

#include "rowwise.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kMaxTaps = 8, kMaxKeySize = 256;  // as in ops/kernels.py
constexpr int64_t kRowsAhead = 2;                   // rows lie too far apart for the CPU to prefetch them by itself

// A state that only decays would end among the subnormal floats and stay there, and x86 is slow at those. The CPUs'
// flush-to-zero modes don't all give the same bits. So the delta rule adds this to its products, which costs nothing in
// a multiply-add, and is lost in the rounding of any value that matters.
constexpr float kNegligible = 0x1p-60f;

// Where float `index` of the layer's stretch is, in the state whose table begins at `table`.
inline float* find_float(const States& states, int64_t table, int64_t index) {
    const int64_t at = states.offset + index;
    return states.data + states.block_tables[table + at / states.page_floats] * states.block_stride +
           at % states.page_floats;
}

// Calls `copy(paged, done, length)` for each run of these floats that lies in one page.
template <class Copy>
void for_runs(const States& states, int64_t table, int64_t first, int64_t count, Copy copy) {
    for (int64_t done = 0, length; done < count; done += length) {
        length = std::min(count - done, states.page_floats - (states.offset + first + done) % states.page_floats);
        copy(find_float(states, table, first + done), done, length);
    }
}

// A negative `table` is NO_SLOT, which reads as zeros and is not written.
inline void read_state(const States& states, int64_t table, int64_t first, int64_t count, float* to) {
    if (table < 0) return std::fill(to, to + count, 0.0f);
    for_runs(states, table, first, count, [&](const float* paged, int64_t done, int64_t length) {
        std::memcpy(to + done, paged, length * sizeof(float));
    });
}

inline void write_state(const States& states, int64_t table, int64_t first, int64_t count, const float* from) {
    if (table < 0) return;
    for_runs(states, table, first, count, [&](float* paged, int64_t done, int64_t length) {
        std::memcpy(paged, from + done, length * sizeof(float));
    });
}

template <class>
void short_conv(const ShortConv& op, const Step& step) {
    constexpr int64_t kTileChannels = 512;
    const States& states = op.states;
    const int64_t taps = op.taps, channels = op.channels, tiles = ceil_div(channels, kTileChannels);
    for_tiles(step, step.sequences * tiles, [&](int64_t tile, int64_t) {
        const int64_t sequence = tile / tiles, first = tile % tiles * kTileChannels;
        const int64_t count = std::min(kTileChannels, channels - first);
        // The last inputs, oldest first. Going to the next row moves these pointers, and no floats.
        alignas(kLineBytes) float memory[kMaxTaps][kTileChannels];
        float* window[kMaxTaps];
        for (int64_t tap = 0; tap < taps; ++tap) window[tap] = memory[tap];
        for (int64_t tap = 0; tap < taps - 1; ++tap)
            read_state(states, states.sources[sequence], tap * channels + first, count, window[tap]);
        const auto save = [&](int64_t table) {
            for (int64_t tap = 0; tap < taps - 1; ++tap)
                write_state(states, table, tap * channels + first, count, window[tap]);
        };

        for (int64_t row = states.row_starts[sequence]; row < states.row_starts[sequence + 1]; ++row) {
            const float* x = op.x + row * op.width + first;
            for (int64_t i = 0; i < count; i += kLanes) {
                const int64_t left = count - i;
                prefetch(x + i, kRowsAhead * op.width * sizeof(float));
                const Vec input = load(x + i, left);
                store(window[taps - 1] + i, op.gated ? input * load(x + 2 * channels + i, left) : input);
                Vec sum = op.bias ? load(op.bias + first + i, left) : broadcast(0);
                for (int64_t tap = 0; tap < taps; ++tap)
                    sum = fma(load(op.weights + tap * channels + first + i, left), load(window[tap] + i, left), sum);
                const Vec factor = op.gated ? load(x + channels + i, left) : sigmoid(sum);
                store(op.out + row * channels + first + i, left, sum * factor);
            }
            std::rotate(window, window + 1, window + taps);
            save(states.copies[row]);
        }
        save(states.targets[sequence]);
    });
}

inline int64_t qkv_width(const GatedDelta& op) {
    return 2 * op.key_heads * op.key_size + op.value_heads * op.value_size;
}

// Normalizes a row's queries and keys in place, and works out each head's strength and decay.
inline void prepare_delta_row(const GatedDelta& op, int64_t row) {
    const int64_t heads = op.value_heads, size = op.key_size;
    for (int64_t head = 0; head < 2 * op.key_heads; ++head) {
        float* x = op.qkv + row * qkv_width(op) + head * size;
        const float scale = 1 / std::sqrt((dot(x, x, size) + 1e-6f) * (head < op.key_heads ? size : 1));
        for (int64_t i = 0; i < size; ++i) x[i] *= scale;
    }
    const float *b = op.gates + (row + 1) * op.gates_width - 2 * heads, *a = b + heads;
    float *strengths = op.scratch + row * 2 * heads, *decays = strengths + heads;
    for (int64_t i = 0; i < heads; i += kLanes) {
        const int64_t left = heads - i;
        const Vec time = softplus(load(a + i, left) + load(op.time_bias + i, left));
        store(strengths + i, left, sigmoid(load(b + i, left)));
        const Vec decay = exp2(load(op.rates + i, left) * time * broadcast(kLog2E));
        store(decays + i, left, max(broadcast(kNegligible), decay));
    }
}

// Takes some neighbouring panels of one head's state through a sequence's rows. Columns never meet, so the bits do not
// depend on how many panels go together.
template <int Panels>
void run_delta_panels(const GatedDelta& op, int64_t sequence, int64_t head, int64_t panel) {
    const States& states = op.states;
    const int64_t size = op.key_size, width = qkv_width(op), heads = op.value_heads, key_width = op.key_heads * size;
    const int64_t first_row = states.row_starts[sequence], end = states.row_starts[sequence + 1];
    const int64_t panels = ceil_div(op.value_size, kLanes), source = states.sources[sequence];
    const int64_t first = (head * panels + panel) * size * kLanes, count = Panels * size * kLanes;
    const int64_t column = head * op.value_size + panel * kLanes, columns = op.value_size - panel * kLanes;
    if (first_row == end) return;

    alignas(kLineBytes) float state[Panels * kMaxKeySize * kLanes];
    read_state(states, source, first, count, state);
    // In decoding, the time goes into reading the state, so the next panels are fetched beside the arithmetic.
    const bool has_next = source >= 0 && panel + Panels < panels;
    const float* next_panels = has_next ? find_float(states, source, first + count) : state;
    const float* queries = op.qkv + head / (heads / op.key_heads) * size;  // of the key head that this head shares
    Vec recalled[1][Panels];  // k @ S, before the row's decay
    UNROLLED for (int p = 0; p < Panels; ++p) recalled[0][p] = broadcast(0);
    multiply_add(recalled, queries + first_row * width + key_width, 0, state, size, [&](int64_t i) {
        UNROLLED for (int p = 0; p < Panels; ++p) prefetch(next_panels, (i * Panels + p) * kLineBytes);
    });

    for (int64_t row = first_row; row < end; ++row) {
        const float *query = queries + row * width, *key = query + key_width;
        const float* next_key = row + 1 < end ? key + width : key;  // after the last row, its product is not used
        const float* value = op.qkv + row * width + 2 * key_width + column;
        const Vec strength = broadcast(op.scratch[row * 2 * heads + head]);
        const Vec decay = broadcast(op.scratch[row * 2 * heads + heads + head]), negligible = broadcast(kNegligible);
        for (int64_t i = 0; i < size; i += kLanes) {
            prefetch(query + i, kRowsAhead * width * sizeof(float));
            prefetch(key + i, kRowsAhead * width * sizeof(float));
        }
        Vec change[Panels], out[Panels];
        UNROLLED for (int p = 0; p < Panels; ++p) {
            prefetch(value + p * kLanes, kRowsAhead * width * sizeof(float));
            const Vec error = load(value + p * kLanes, columns - p * kLanes) - decay * recalled[0][p];
            change[p] = fma(strength, error, negligible);
            out[p] = recalled[0][p] = broadcast(0);
        }
        // One pass over the state updates it, and multiplies it by this row's query and by the next row's key.
        for (int64_t i = 0; i < size; ++i) {
            const Vec k = broadcast(key[i]), q = broadcast(query[i]), next_k = broadcast(next_key[i]);
            UNROLLED for (int p = 0; p < Panels; ++p) {
                float* at = state + (p * size + i) * kLanes;
                const Vec updated = fma(k, change[p], fma(decay, load(at), negligible));
                store(at, updated);
                out[p] = fma(q, updated, out[p]);
                recalled[0][p] = fma(next_k, updated, recalled[0][p]);
            }
        }
        UNROLLED for (int p = 0; p < Panels; ++p)
            store(op.out + row * heads * op.value_size + column + p * kLanes, columns - p * kLanes, out[p]);
        write_state(states, states.copies[row], first, count, state);
    }
    write_state(states, states.targets[sequence], first, count, state);
}

template <class>
void gated_delta(const GatedDelta& op, const Step& step) {
    // Two registers' worth of columns keep the multipliers busy, and leave enough registers for the rest.
    constexpr int kPanels = kRegisterBytes == 64 ? 2 : 1;
    const int64_t panels = ceil_div(op.value_size, kLanes);
    for_rows(step, 2 * op.key_heads * op.key_size, [&](int64_t row) { prepare_delta_row(op, row); });
    for_tiles(step, step.sequences * op.value_heads, [&](int64_t tile, int64_t) {
        for (int64_t panel = 0; panel < panels; panel += kPanels) {
            with_constant<kPanels>(std::min<int64_t>(kPanels, panels - panel), [&](auto count) {
                run_delta_panels<count>(op, tile / op.value_heads, tile % op.value_heads, panel);
            });
        }
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
