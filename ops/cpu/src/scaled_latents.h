// Latent attention over 8-bit KV. A latent is cached in two halves, as a key and a value, each with its own scale. The
// value that attention sums spans both, so each segment is first decoded to float32, once for all the heads.
#pragma once

#include "scaled_kv.h"
#include "segment.h"

namespace asyncllm::ASYNCLLM_ISA {

// The values of the codes in a panel's row.
NEVER_INLINE inline Vec row_of_codes(const uint8_t* panel, KvFormat format, int64_t row) {
    if (format == KvFormat::fp8)
        return load(reinterpret_cast<const ShrunkE4m3*>(panel) + row * kLanes) * broadcast(kE4m3Unit);
    const Words line = load_words(reinterpret_cast<const uint32_t*>(panel) + row / 4 * kLanes);
    return signed_to_float(line >> row % 4 * 8 & 255) - broadcast(kCodeCentre);
}

// Undoes the turn and the scaling of 16 positions' heads, which are a panel's columns.
NEVER_INLINE inline void decode_panel(float* panel, int64_t size, const float* scales) {
    const int64_t group = turn_size(size), end = size * kLanes;
    for (int64_t apart = kLanes; apart < group * kLanes; apart *= 2)
        for (int64_t run = 0; run < end; run += 2 * apart)
            for (int64_t i = run; i < run + apart; i += kLanes) {
                const Vec first = load(panel + i), second = load(panel + i + apart);
                store(panel + i, first + second);
                store(panel + i + apart, first - second);
            }
    const Vec factors = load(scales) * broadcast(1.0f / group);
    for (int64_t i = 0; i < end; i += kLanes) store(panel + i, load(panel + i) * factors);
}

struct ScaledLatentMethod : FloatMethod<uint8_t> {
    template <class Use>
    static void with_segment(const Attention& op, const CachedSegment<uint8_t>& cached, Range keys, bool,
                             float* scratch, Use use) {
        const int64_t size = cached.head_size, half_page = cached.half_page;
        WidenedSegment widened(size, op.latent, scratch);
        widened.widen_latents(keys, [&](int64_t page, float* key) {
            const uint8_t* halves[] = {cached.pages[page], cached.pages[page] + half_page};
            join_halves(size, key, [&](int64_t half, int64_t i) INLINED {
                prefetch(cached.ahead[page], half * half_page + i * kLanes);
                return row_of_codes(halves[half], op.cache.format, i);
            });
            for (int half : {0, 1}) decode_panel(key + half * size * kLanes, size, scales_of(halves[half], half_page));
        });
        use(widened);
    }
};

}  // namespace asyncllm::ASYNCLLM_ISA
