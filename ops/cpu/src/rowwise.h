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
            for (int64_t i = 0; i < width; i += kLanes) {
                prefetch(x, (width + i) * sizeof(float));
                prefetch_for_writing(out, i * sizeof(float));
                store(residual + i, width - i, load(residual + i, width - i) + load(x + i, width - i));
            }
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
        float* heads = op.qkv + row * op.width + op.first_column;
        for (int64_t first = 0; first < op.heads * op.head_size; first += op.head_size)
            rms_norm(heads + first, op.weight + first, op.head_size, op.eps, heads + first);
    });
}

// The e for which Phi(x) = 1 / (1 + 2^e). It is an odd polynomial, fitted so that x * Phi(x) is within 1e-7.
ALWAYS_INLINE Vec normal_exponent(Vec x) {
    constexpr float kTerms[] = {-2.3022072f,      -0.104838581f,   9.55928456e-05f, 1.59389439e-04f,
                                -1.14524337e-05f, 3.85045232e-07f, -5.20991411e-09f};
    const Vec square = min(broadcast(36), x * x);  // the fit ends at 6, where Phi is 0 or 1 in float32
    Vec series = broadcast(kTerms[6]);
    UNROLLED for (int power = 5; power >= 0; --power) series = fma(series, square, broadcast(kTerms[power]));
    return x * series;
}

template <class>
void activate(const Activate& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        const int64_t width = op.width;
        const bool gated = op.gated, is_erf = op.is_erf;
        const float* x = op.x + row * (gated ? 2 : 1) * width;
        const Vec linear = broadcast(-kLog2E * op.linear), cubic = broadcast(-kLog2E * op.cubic);
        float* out = op.out + row * width;
        const Vec highest = broadcast(op.limit), lowest = broadcast(-op.limit), up_offset = broadcast(op.up_offset);
        for (int64_t i = 0; i < width; i += kLanes) {
            constexpr int64_t kAhead = 2048;
            prefetch(x + i, kAhead);
            prefetch(x + width + i, kAhead);
            prefetch_for_writing(out + i, kAhead);
            const Vec gate = min(highest, load(x + i, width - i));
            const Vec exponent = is_erf ? normal_exponent(gate) : gate * fma(gate * cubic, gate, linear);
            const Vec decay = exp2(min(broadcast(128), exponent));
            Vec activated = gate / (broadcast(1) + decay);
            if (gated) activated = activated * (max(lowest, min(highest, load(x + width + i, width - i))) + up_offset);
            store(out + i, width - i, activated);
        }
    });
}

template <class>
void add_scale(const AddScale& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        const int64_t width = op.width;
        const float scale = op.scale, *x = op.x ? op.x + row * width : nullptr;
        float* out = op.out + row * width;
        for (int64_t i = 0; i < width; ++i) out[i] = (x ? out[i] + x[i] : out[i]) * scale;
    });
}

template <class>
void scale_by_position(const ScaleByPosition& op, const Step& step) {
    for_rows(step, op.columns, [&](int64_t row) {
        const float scale = op.scales[op.positions[row]];
        float* x = op.x + row * op.width;
        for (int64_t i = 0, columns = op.columns; i < columns; ++i) x[i] *= scale;
    });
}

// log(1 + e^x), which is max(x, 0) + log(1 + t) for t = e^-|x|. That log is 2 atanh(t / (2 + t)), a quick series.
ALWAYS_INLINE Vec softplus(Vec x) {
    const Vec t = exp2(magnitude(x) * broadcast(-kLog2E)), ratio = t / (broadcast(2) + t);
    Vec series = broadcast(0);
    UNROLLED for (int power = 13; power > 0; power -= 2) series = fma(series, ratio * ratio, broadcast(2.0f / power));
    return fma(series, ratio, max(broadcast(0), x));
}

ALWAYS_INLINE Vec sigmoid(Vec x) {
    return broadcast(1) / (broadcast(1) + exp2(min(broadcast(128), x * broadcast(-kLog2E))));
}

ALWAYS_INLINE Vec gate_factor(GateFunction function, Vec x) {
    if (function == GateFunction::softplus) return softplus(x);
    return function == GateFunction::silu ? x * sigmoid(x) : sigmoid(x);
}

template <class>
void gate(const Gate& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        const int64_t count = op.gate_count, run = op.width / count;
        const float* gates = op.gates + row * op.gates_width + op.first_column;
        float *x = op.x + row * op.width, factors[kLanes];
        for (int64_t first = 0; first < count; first += kLanes) {
            const Vec factor = gate_factor(op.function, load(gates + first, count - first));
            if (run == 1) {
                store(x + first, count - first, load(x + first, count - first) * factor);
                continue;
            }
            store(factors, factor);
            for (int64_t gate = first; gate < std::min(first + kLanes, count); ++gate)
                for (int64_t i = 0; i < run; ++i) x[gate * run + i] *= factors[gate - first];
        }
    });
}

template <class>
void gather_columns(const GatherColumns& op, const Step& step) {
    for_rows(step, op.count, [&](int64_t row) {
        const float* x = op.x + row * op.width;
        const int32_t* columns = op.columns;
        float* out = op.out + row * op.out_width + op.first_column;
        for (int64_t i = 0, count = op.count; i < count; ++i) out[i] = x[columns[i]];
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
