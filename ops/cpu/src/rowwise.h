// The ops that treat each row alone: norms, activations and gathering.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

inline float dot(const float* x, const float* y, int64_t width) {
    Vec sum = broadcast(0);
    for (int64_t i = 0; i < width; i += kLanes) sum = fma(load(x + i, width - i), load(y + i, width - i), sum);
    return sum_of(sum);
}

// `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, int64_t width, float eps, float* out) {
    const float scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
    for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

template <class>
void add_norm(const AddNorm& op, const Step& step) {
    const int64_t width = op.width;
    for_rows(step, width, [&, width](int64_t row) {
        float *residual = op.residual + row * width, *out = op.out + row * width;
        if (op.x) {
            const float* x = op.x + row * width;
            for (int64_t i = 0; i < width; ++i) residual[i] += x[i];
        }
        if (!op.bias) return rms_norm(residual, op.weight, width, op.eps, out);
        Vec sum = broadcast(0);
        for (int64_t i = 0; i < width; i += kLanes) sum = sum + load(residual + i, width - i);
        const float mean = sum_of(sum) / width;
        for (int64_t i = 0; i < width; ++i) out[i] = residual[i] - mean;
        rms_norm(out, op.weight, width, op.eps, out);
        for (int64_t i = 0; i < width; ++i) out[i] += op.bias[i];
    });
}

template <class>
void head_norm(const HeadNorm& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        float* heads = op.qkv + row * op.width;
        for (int64_t first = 0; first < op.heads * op.head_size; first += op.head_size)
            rms_norm(heads + first, op.weight + first, op.head_size, op.eps, heads + first);
    });
}

template <class>
void activate(const Activate& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        const int64_t width = op.width;
        const bool gated = op.gated;
        const float* x = op.x + row * (gated ? 2 : 1) * width;
        const Vec linear = broadcast(-kLog2E * op.linear), cubic = broadcast(-kLog2E * op.cubic);
        float* out = op.out + row * width;
        for (int64_t i = 0; i < width; i += kLanes) {
            const Vec gate = load(x + i, width - i);
            const Vec decay = exp2(min(broadcast(128), gate * fma(gate * cubic, gate, linear)));
            const Vec activated = gate / (broadcast(1) + decay);
            store(out + i, width - i, gated ? activated * load(x + width + i, width - i) : activated);
        }
    });
}

template <class>
void soft_cap(const SoftCap& op, const Step& step) {
    for_rows(step, op.vocab, [&](int64_t row) {
        float* logits = op.logits + row * op.vocab;
        for (int64_t i = 0; i < op.vocab; i += kLanes)
            store(logits + i, op.vocab - i, soft_capped(load(logits + i, op.vocab - i), op.cap));
    });
}

template <class>
void gather_rows(const GatherRows& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        std::memcpy(op.out + row * op.width, op.x + op.indices[row] * op.width, op.width * sizeof(float));
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
