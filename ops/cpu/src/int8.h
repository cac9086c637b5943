// Fills a matrix of 8-bit integers, and looks rows up in it. int8_format.h explains the format.
#pragma once

#include "int8_format.h"
#include "matrix.h"

namespace asyncllm::ASYNCLLM_ISA {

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

}  // namespace asyncllm::ASYNCLLM_ISA
