// The ops that treat each row alone: norms, activations and LoRA.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

template <class T>
float dot(const float* x, const T* y, int64_t width) {
    Vec sum = broadcast(0);
    for (int64_t i = 0; i < width; i += kLanes) sum = fma(load(x + i, width - i), load(y + i, width - i), sum);
    return sum_of(sum);
}

inline void add_rms_norm(const AddRmsNorm& op, const Step& step) {
    const int64_t width = op.width;
    for_rows(step, width, [&, width](int64_t row) {
        float *residual = op.residual + row * width, *out = op.out + row * width;
        if (op.x) {
            const float* x = op.x + row * width;
            for (int64_t i = 0; i < width; ++i) residual[i] += x[i];
        }
        const float scale = 1 / std::sqrt(dot(residual, residual, width) / width + float(op.eps));
        const float* weight = op.weight;
        for (int64_t i = 0; i < width; ++i) out[i] = residual[i] * scale * weight[i];
    });
}

inline void gated_activation(const GatedActivation& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        const int64_t width = op.width;
        const float* gate_up = op.gate_up + row * 2 * width;
        float* out = op.out + row * width;
        for (int64_t i = 0; i < width; i += kLanes) {
            const Vec gate = load(gate_up + i, width - i), up = load(gate_up + width + i, width - i);
            const Vec decay = exp2(min(broadcast(128), gate * broadcast(-kLog2E)));
            store(out + i, width - i, gate / (broadcast(1) + decay) * up);
        }
    });
}

inline void keep_rows(const KeepRows& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        std::memcpy(op.out + row * op.width, op.x + op.indices[row] * op.width, op.width * sizeof(float));
    });
}

// Calls `use(row, output, product)` for the first `outputs` outputs of each row that has an adapter.
template <class T, class Use>
void for_adapter_products(const Step& step, const float* x, const Adapters& adapters, const int32_t* slots,
                          int64_t outputs, Use use) {
    const int64_t inputs = adapters.inputs;
    for_rows(step, outputs * inputs, [&](int64_t row) {
        if (slots[row] < 0 || slots[row] >= adapters.slots) return;
        const T* weights = static_cast<const T*>(adapters.weights) + slots[row] * adapters.outputs * inputs;
        for (int64_t i = 0; i < outputs; ++i) use(row, i, dot(x + row * inputs, weights + i * inputs, inputs));
    });
}

template <class T>
void lora_shrink(const LoraShrink& op, const Step& step) {
    for_adapter_products<T>(step, op.x, op.a, op.slots, op.a.outputs, [&](int64_t row, int64_t i, float product) {
        op.out[row * op.a.outputs + i] = float(op.scale) * product;
    });
}

template <class T>
void lora_expand(const LoraExpand& op, const Step& step) {
    const int64_t columns = std::clamp<int64_t>(op.width - op.offset, 0, op.b.outputs);
    for_adapter_products<T>(step, op.x, op.b, op.slots, columns, [&](int64_t row, int64_t i, float product) {
        float& out = op.out[row * op.width + op.offset + i];
        out = op.add ? out + product : product;
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
