// From logits to log-probabilities and tokens. ops/reference/sampling.py spells out the rules of sampling.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kScanBlock = 512, kSkipBlock = 64;
constexpr uint32_t kWeightOne = 1u << 31;

// One row's settings, laid out as SAMPLE_SETTINGS in ops/kernels.py.
struct SampleSettings {
    uint64_t seed;
    int32_t position, top_k;
    float temperature, top_p, min_p;
    int32_t unused;
};

struct Best {
    float logit;    // NaN if any logit is
    int64_t block;  // where to start looking for its first occurrence
};

inline Best find_best(const float* logits, int64_t vocab) {
    Best best{-kInfinity, 0};
    Vec positives = broadcast(0);  // their sum is NaN only if a logit is
    for (int64_t block = 0; block < vocab; block += kScanBlock) {
        Vec top = broadcast(-kInfinity);
        for (int64_t i = block; i < std::min(block + kScanBlock, vocab); i += kLanes) {
            const Vec values = load(logits + i, vocab - i, -kInfinity);
            top = max(values, top);
            positives = positives + max(broadcast(0), values);
        }
        if (const float logit = max_of(top); logit > best.logit) best = {logit, block};
    }
    if (const float sum = sum_of(positives); sum != sum) best.logit = sum;
    return best;
}

template <class>
void log_softmax(const LogSoftmax& op, const Step& step) {
    for_rows(step, op.vocab, [&](int64_t row) {
        const int64_t vocab = op.vocab;
        float* logits = op.logits + row * vocab;
        const float best = find_best(logits, vocab).logit;
        Vec sum = broadcast(0);
        for (int64_t i = 0; i < vocab; i += kLanes)
            sum = sum + exp2((load(logits + i, vocab - i, -kInfinity) - broadcast(best)) * broadcast(kLog2E));
        const float log_sum = std::log(double(sum_of(sum)));  // in double, so that C libraries round it alike
        for (int64_t i = 0; i < vocab; ++i) logits[i] = logits[i] - best - log_sum;
    });
}

inline uint64_t random_bits(uint64_t seed, int64_t position) {
    const auto mix = [](uint64_t z) {
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
        z = (z ^ z >> 27) * 0x94D049BB133111EB;
        return z ^ z >> 31;
    };
    return mix(mix(seed) + uint64_t(position + 1) * 0x9E3779B97F4A7C15);
}

// Replaces each logit by its probability relative to the best token's, as an integer up to kWeightOne.
inline const uint32_t* weigh_logits(float* logits, int64_t vocab, float best, float temperature) {
    for (int64_t i = 0; i < vocab; i += kLanes) {
        const Vec exponent = (load(logits + i, vocab - i) - broadcast(best)) / broadcast(temperature);
        const Vec share = exp2(min(broadcast(0), exponent * broadcast(kLog2E)));
        uint32_t weights[kLanes];
        store_truncated(weights, max(share, broadcast(0)) * broadcast(kWeightOne));  // `max` turns NaN to 0
        vocab - i >= kLanes ? std::memcpy(logits + i, weights, sizeof weights)
                            : std::memcpy(logits + i, weights, (vocab - i) * sizeof(uint32_t));
    }
    return reinterpret_cast<const uint32_t*>(logits);
}

// Two measures of the weights that reach `threshold`: top-k goes by their count, and top-p by their sum.
inline uint64_t count_from(const uint32_t* weights, int64_t size, uint32_t threshold) {
    uint32_t count = 0;
    for (int64_t i = 0; i < size; ++i) count += weights[i] >= threshold;
    return count;
}

inline uint64_t mass_from(const uint32_t* weights, int64_t size, uint32_t threshold) {
    uint64_t mass = 0;
    for (int64_t i = 0; i < size; ++i) mass += weights[i] & -uint32_t(weights[i] >= threshold);
    return mass;
}

// Finds the highest threshold, not below `lowest`, whose measure is at least `needed`. A few passes over all the
// weights find its order of magnitude, and a bisection over the weights of that order does the rest.
template <class Measure>
uint32_t highest_threshold(const uint32_t* weights, int64_t vocab, uint32_t lowest, uint64_t needed, Measure measure,
                           uint32_t* candidates) {
    uint32_t high = kWeightOne + 1, low;
    uint64_t above = 0;  // the measure of the weights that reach `high`
    for (;; high = low) {
        low = std::max(high >> 4, lowest);
        const uint64_t reached = measure(weights, vocab, low);
        if (reached >= needed) break;
        if (low == lowest) return lowest;
        above = reached;
    }
    int64_t size = 0;
    for (int64_t first = 0; first < vocab; first += kSkipBlock) {
        const int64_t end = std::min(first + kSkipBlock, vocab);
        if (count_from(weights + first, end - first, low) == 0) continue;
        for (int64_t i = first; i < end; ++i) {
            candidates[size] = weights[i];
            size += weights[i] - low < high - low;
        }
    }
    while (high - low > 1) {
        const uint32_t middle = low + (high - low) / 2;
        (above + measure(candidates, size, middle) >= needed ? low : high) = middle;
    }
    return low;
}

inline int32_t sample_row(float* logits, int64_t vocab, const SampleSettings& settings, uint32_t* scratch) {
    const Best best = find_best(logits, vocab);
    if (!(std::fabs(best.logit) < kInfinity)) return -1;
    int64_t token = best.block;
    while (logits[token] != best.logit) ++token;
    if (!(settings.temperature > 0)) return token;

    const uint32_t* weights = weigh_logits(logits, vocab, best.logit, settings.temperature);
    uint32_t threshold =
        settings.min_p > 0 ? std::clamp<double>(double(settings.min_p) * kWeightOne, 1, kWeightOne) : 1;
    if (0 < settings.top_k && settings.top_k < vocab)
        threshold = highest_threshold(weights, vocab, threshold, settings.top_k, count_from, scratch);
    if (settings.top_p < 1) {
        const double needed = std::ceil(double(settings.top_p) * double(mass_from(weights, vocab, threshold)));
        threshold = highest_threshold(weights, vocab, threshold, std::max(needed, 1.0), mass_from, scratch);
    }

    const __uint128_t bits = random_bits(settings.seed, settings.position);
    uint64_t target = bits * mass_from(weights, vocab, threshold) >> 64;
    token = 0;
    for (const int64_t stride : {kScanBlock, int64_t(1)}) {
        for (;; token += stride) {
            const uint64_t mass = mass_from(weights + token, std::min(stride, vocab - token), threshold);
            if (target < mass) break;
            target -= mass;
        }
    }
    return token;
}

template <class>
void sample(const Sample& op, const Step& step) {
    for_tiles(step, step.rows, [&](int64_t row, int64_t thread) {
        SampleSettings settings;
        std::memcpy(&settings, op.settings + row * sizeof settings, sizeof settings);
        op.out[row] = sample_row(op.logits + row * op.vocab, op.vocab, settings, op.scratch + thread * op.vocab);
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
