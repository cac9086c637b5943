// Chooses each row's experts, and adds up their results. grouped_linear.h has the products in between.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kMaxExperts = 1024;  // MAX_EXPERTS in ops/kernels.py

// Marks the best value that is not yet taken, and returns its index. Of equals, or if all are NaN, that is the lowest.
inline int64_t take_best(const float* values, bool* taken, int64_t count) {
    int64_t best = std::find(taken, taken + count, false) - taken;
    for (int64_t i = best + 1; i < count; ++i)
        if (values[i] > values[best] && !taken[i]) best = i;
    taken[best] = true;
    return best;
}

// `scores` has room for whole vectors.
inline void score_experts(const float* logits, int64_t count, Scoring scoring, float* scores) {
    if (scoring == Scoring::sigmoid) {
        for (int64_t i = 0; i < count; i += kLanes) {
            const Vec decay = exp2(min(broadcast(128), load(logits + i, count - i) * broadcast(-kLog2E)));
            store(scores + i, broadcast(1) / (broadcast(1) + decay));
        }
        return;
    }
    Vec bests = broadcast(-kInfinity), sum = broadcast(0);
    for (int64_t i = 0; i < count; i += kLanes) bests = max(load(logits + i, count - i, -kInfinity), bests);
    const Vec best = broadcast(max_of(bests));
    for (int64_t i = 0; i < count; i += kLanes) {
        store(scores + i, exp2((load(logits + i, count - i, -kInfinity) - best) * broadcast(kLog2E)));
        sum = sum + load(scores + i);
    }
    const Vec total = broadcast(sum_of(sum));
    for (int64_t i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / total);
}

// Marks as taken every expert that is not in one of the best groups.
inline void exclude_worse_groups(const Route& op, const float* merits, bool* taken) {
    const int64_t size = op.experts / op.groups;
    float group_merits[kMaxExperts];
    bool is_kept[kMaxExperts];
    for (int64_t group = 0; group < op.groups; ++group) {
        const float* own = merits + group * size;
        const float best = own[take_best(own, taken + group * size, size)];
        group_merits[group] = best + own[take_best(own, taken + group * size, size)];
        is_kept[group] = false;
    }
    for (int64_t i = 0; i < op.top_groups; ++i) take_best(group_merits, is_kept, op.groups);
    for (int64_t group = 0; group < op.groups; ++group) std::fill_n(taken + group * size, size, !is_kept[group]);
}

template <class>
void route(const Route& op, const Step& step) {
    for_rows(step, op.experts * op.top_k, [&](int64_t row) {
        const float* logits = op.logits + row * op.experts;
        float scores[kMaxExperts], merits[kMaxExperts];
        bool taken[kMaxExperts];
        score_experts(logits, op.experts, op.scoring, scores);
        // A softmax keeps the logits' order, but its rounding could make ties of them.
        const float* unbiased = op.scoring == Scoring::softmax ? logits : scores;
        for (int64_t i = 0; i < op.experts; ++i) merits[i] = unbiased[i] + (op.choice_bias ? op.choice_bias[i] : 0);
        std::fill_n(taken, op.experts, false);
        if (op.top_groups < op.groups) exclude_worse_groups(op, merits, taken);

        int32_t* choices = op.choices + row * op.top_k;
        float sum = float(op.epsilon);
        for (int64_t i = 0; i < op.top_k; ++i) sum += scores[choices[i] = take_best(merits, taken, op.experts)];
        for (int64_t i = 0; i < op.top_k; ++i) {
            const float weight = scores[choices[i]] / (op.normalize ? sum : 1) * float(op.scale);
            op.weights[row * op.top_k + i] = op.expert_scales ? weight * op.expert_scales[choices[i]] : weight;
        }
    });
}

template <class>
void add_choices(const AddChoices& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        const int64_t width = op.width, top_k = op.top_k;
        const float *x = op.x + row * top_k * width, *weights = op.weights + row * top_k;
        float* out = op.out + row * width;
        for (int64_t i = 0; i < width; i += kLanes) {
            Vec sum = op.add ? load(out + i, width - i) : broadcast(0);
            for (int64_t choice = 0; choice < top_k; ++choice)
                sum = fma(load(x + choice * width + i, width - i), broadcast(weights[choice]), sum);
            store(out + i, width - i, sum);
        }
    });
}

template <class>
void choice_slots(const ChoiceSlots& op, const Step& step) {
    for_rows(step, op.top_k, [&](int64_t row) {
        for (int64_t i = 0, at = row * op.top_k; i < op.top_k; ++i, ++at)
            op.out[at] = op.slots[row] < 0 ? -1 : op.slots[row] * op.matrices + (op.choices ? op.choices[at] : i);
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
