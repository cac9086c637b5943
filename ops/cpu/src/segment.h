// Attention of a few queries over one segment of the context.
//
// Segments are cut at fixed positions. Each gives a query a partial result that owes nothing to any other segment or
// query, and partials are merged in order of position. So it makes no difference to the bits which queries are
// computed together, or whether one thread takes all of a query's segments.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kSegment = 256, kSegmentPages = kSegment / kLanes;

// A partial result holds the weighted sum of the values, then the sum of the softmax weights (still spread over 16
// lanes), then the highest score. The weights in both sums are relative to that score.
struct PartialLayout {
    int64_t weights, best, size;

    explicit PartialLayout(int64_t head_size)
        : weights(round_up(head_size, kLanes)), best(weights + kLanes), size(best + kLanes) {}

    void clear(float* partial) const {
        for (int64_t i = 0; i < best; i += kLanes) store(partial + i, broadcast(0));
        partial[best] = -kInfinity;
    }

    // Starts a total with one score that has a weight but no value.
    void start_with_sink(float* total, float score) const {
        clear(total);
        total[weights] = 1;
        total[best] = score;
    }

    void merge(float* total, const float* partial) const {
        const float top = std::max(total[best], partial[best]);
        const Vec keep = exp2(broadcast(total[best] - top)), take = exp2(broadcast(partial[best] - top));
        for (int64_t i = 0; i < best; i += kLanes)
            store(total + i, fma(load(partial + i), take, load(total + i) * keep));
        total[best] = top;
    }

    void finish(const float* total, int64_t head_size, float* out) const {
        const Vec scale = broadcast(1 / sum_of(load(total + weights)));
        for (int64_t i = 0; i < head_size; i += kLanes) store(out + i, head_size - i, load(total + i) * scale);
    }
};

// A segment read straight from the cache, for when few queries use it. Prefetching hides the memory's latency: a page's
// values are fetched while its keys are scored, and the keys of the pages `ahead` while its values are summed.
template <class T>
struct CachedSegment {
    static constexpr int kPanels = 1;  // how many pages of keys, or panels of values, it multiplies at once
    int64_t head_size, half_page;
    const T *pages[kSegmentPages], *ahead[kSegmentPages];

    int64_t value_size() const { return head_size; }

    static auto prefetcher(const T* panel) {
        return [panel](int64_t k) { prefetch(panel, k * kLanes * sizeof(T)); };
    }

    template <int Rows>
    ALWAYS_INLINE void add_scores(Vec (&sums)[Rows][1], const float* queries, int64_t page) const {
        multiply_add(sums, queries, head_size, pages[page], head_size, prefetcher(pages[page] + half_page));
    }

    template <int Rows>
    ALWAYS_INLINE void add_values(Vec (&sums)[Rows][1], const float* weights, Range keys, int64_t column) const {
        for (uint64_t key = keys.first, end; key < uint64_t(keys.end); key = end) {
            const uint64_t page = key / kLanes, within = (column + key % kLanes) * kLanes;
            end = std::min<uint64_t>((page + 1) * kLanes, keys.end);
            multiply_add(sums, weights + key, kSegment, pages[page] + half_page + within, end - key,
                         prefetcher(ahead[page] + within));
        }
    }
};

// In a page, keys and values are each other's transposes, 16 by 16 elements at a time.
inline void transpose_square(const float* from, float* to, int64_t rows, int64_t columns) {
    constexpr int64_t kRowBytes = kLanes * sizeof(float);
    transpose<sizeof(float)>(reinterpret_cast<const char*>(from), kRowBytes, reinterpret_cast<char*>(to), kRowBytes,
                             rows, columns);
}

// Writes a page's keys and then its values as one panel of keys. `row(half, i)` is the i'th 16 elements of either.
template <class Row>
ALWAYS_INLINE void join_halves(int64_t head_size, float* key, Row row) {
    for (int64_t i = 0; i < head_size; ++i) store(key + i * kLanes, row(0, i));
    for (int64_t i = 0; i < head_size; i += kLanes) {
        float square[kLanes * kLanes];
        for (int64_t j = 0; j < kLanes; ++j) store(square + j * kLanes, row(1, i + j));
        transpose_square(square, key + (head_size + i) * kLanes, kLanes, std::min(kLanes, head_size - i));
    }
}

// A segment converted once to contiguous panels of float32, for when many queries use it.
struct WidenedSegment {
    static constexpr int kPanels = kFastPanels;
    int64_t key_size, value_columns, page_floats;
    float *key_panels, *value_panels;

    static int64_t floats(int64_t key_size) { return 2 * kSegment * round_up(key_size, kLanes); }

    // `latent` is as in the Attention op.
    WidenedSegment(int64_t head_size, int64_t latent, float* scratch)
        : key_size(latent ? 2 * head_size : head_size),
          value_columns(latent ? latent : head_size),
          page_floats(round_up(key_size, kLanes) * kLanes),
          key_panels(scratch),
          value_panels(scratch + kSegmentPages * page_floats) {}

    int64_t value_size() const { return value_columns; }

    // The key is both halves of a page, which `join(page, key)` writes as one panel. The value is the key's end.
    template <class Join>
    NEVER_INLINE void widen_latents(Range keys, Join join) {
        for (int64_t page = keys.first / kLanes; page * kLanes < keys.end; ++page) {
            float* key = key_panels + page * page_floats;
            join(page, key);
            const float* end = key + (key_size - value_columns) * kLanes;
            float* value = value_panels + page * kLanes * kLanes;
            for (int64_t i = 0; i < value_columns; i += kLanes)
                transpose_square(end + i * kLanes, value + i * kSegment, std::min(kLanes, value_columns - i), kLanes);
        }
    }

    template <class T>
    void widen(const CachedSegment<T>& cached, Range keys) {
        const int64_t half = page_floats;
        for (int64_t page = keys.first / kLanes; page * kLanes < keys.end; ++page) {
            const T *from = cached.pages[page], *next = cached.ahead[page];
            float *keys_to = key_panels + page * half, *values_to = value_panels + page * kLanes * kLanes;
            for (int64_t square = 0; square < half; square += kLanes * kLanes) {
                for (int64_t i = 0; i < kLanes * kLanes; i += kLanes) {
                    prefetch(next, 2 * (square + i) * sizeof(T));
                    store(keys_to + square + i, load(from + square + i));
                    store(values_to + square * kSegmentPages + i, load(from + half + square + i));
                }
            }
        }
    }

    template <int Rows, int Panels>
    ALWAYS_INLINE void add_scores(Vec (&sums)[Rows][Panels], const float* queries, int64_t page) const {
        multiply_add(sums, queries, key_size, key_panels + page * page_floats, page_floats, key_size, [](int64_t) {});
    }

    template <int Rows, int Panels>
    ALWAYS_INLINE void add_values(Vec (&sums)[Rows][Panels], const float* weights, Range keys, int64_t column) const {
        const float* panel = value_panels + column * kSegment + keys.first * kLanes;
        multiply_add(sums, weights + keys.first, kSegment, panel, kSegment * kLanes, keys.size(), [](int64_t) {});
    }
};

// Calls `use(first, count)` for runs of up to Most panels, with each run's count as a compile-time constant.
template <int Most, class Use>
ALWAYS_INLINE void for_panel_runs(Range panels, Use use) {
    for (int64_t first = panels.first; first < panels.end; first += Most)
        with_constant<Most>(std::min<int64_t>(Most, panels.end - first),
                            [&](auto count) INLINED { use(first, count); });
}

template <int Rows, class Segment>
NEVER_INLINE void score(const Segment& segment, Range keys, const float* queries, float* scores) {
    const Range pages{keys.first / kLanes, ceil_div(keys.end, kLanes)};
    for_panel_runs<Segment::kPanels>(pages, [&](int64_t page, auto count) INLINED {
        constexpr int kPanels = decltype(count)::value;
        Vec sums[Rows][kPanels];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < kPanels; ++p) sums[r][p] = broadcast(0);
        segment.add_scores(sums, queries, page);
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < kPanels; ++p)
            store(scores + r * kSegment + (page + p) * kLanes, sums[r][p]);
    });
}

// Turns one query's scores into weights, and starts its partial with their sum and the best score.
NEVER_INLINE inline void softmax(float* scores, Range keys, float cap, PartialLayout layout, float* partial) {
    const Range pages{keys.first / kLanes * kLanes, round_up(keys.end, kLanes)};
    if (cap > 0)
        for (int64_t i = pages.first; i < pages.end; i += kLanes) store(scores + i, soft_capped(load(scores + i), cap));
    std::fill(scores + pages.first, scores + keys.first, -kInfinity);
    std::fill(scores + keys.end, scores + pages.end, -kInfinity);
    Vec bests = broadcast(-kInfinity), sum = broadcast(0);
    for (int64_t i = pages.first; i < pages.end; i += kLanes) bests = max(load(scores + i), bests);
    const float best = max_of(bests);
    for (int64_t i = pages.first; i < pages.end; i += kLanes) {
        const Vec weights = exp2(load(scores + i) - broadcast(best));
        store(scores + i, weights);
        sum = sum + weights;
    }
    layout.clear(partial);
    store(partial + layout.weights, sum);
    partial[layout.best] = best;
}

template <int Rows, class Segment>
NEVER_INLINE void accumulate_values(const Segment& segment, Range keys, const float* weights, float* partials) {
    const PartialLayout layout(segment.value_size());
    for_panel_runs<Segment::kPanels>({0, layout.weights / kLanes}, [&](int64_t panel, auto count) INLINED {
        constexpr int kPanels = decltype(count)::value;
        float* own = partials + panel * kLanes;
        Vec sums[Rows][kPanels];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < kPanels; ++p)
            sums[r][p] = load(own + r * layout.size + p * kLanes);
        segment.add_values(sums, weights, keys, panel * kLanes);
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < kPanels; ++p)
            store(own + r * layout.size + p * kLanes, sums[r][p]);
    });
}

// Writes a partial for each query that sees any keys. `seen[r]` is the range of keys that query r sees, and neither
// of its ends may decrease from one query to the next.
template <int Rows, class Segment>
void attend_segment(const Segment& segment, const Range* seen, const float* queries, float cap, float* scores,
                    float* partials) {
    const PartialLayout layout(segment.value_size());
    score<Rows>(segment, {seen[0].first, seen[Rows - 1].end}, queries, scores);
    for (int r = 0; r < Rows; ++r)
        if (seen[r].size() > 0) softmax(scores + r * kSegment, seen[r], cap, layout, partials + r * layout.size);

    // The values that a query doesn't see may be NaN, so they must be skipped instead of multiplied by zero. The keys
    // that all queries see are summed together, and those before and after them one query at a time.
    const auto weigh_alone = [&](int r, Range keys) {
        if (keys.size() > 0) accumulate_values<1>(segment, keys, scores + r * kSegment, partials + r * layout.size);
    };
    const Range shared{seen[Rows - 1].first, std::max(seen[Rows - 1].first, seen[0].end)};
    for (int r = 0; r < Rows; ++r) weigh_alone(r, {seen[r].first, std::min(seen[r].end, shared.first)});
    if (shared.size() > 0) accumulate_values<Rows>(segment, shared, scores, partials);
    for (int r = 0; r < Rows; ++r) weigh_alone(r, {shared.end, seen[r].end});
}

// Some consecutive queries, and the memory that their attention over one segment works in.
struct Strip {
    int64_t rows;
    const Range* seen;
    const float* queries;
    float cap;
    float *scores, *partials;
};

// Attention in float32, over KV of type T. `PagedAttention` says what a method's members are for.
template <class T>
struct FloatMethod {
    using Element = T;
    static constexpr int kRows = kFastRows;

    static int64_t query_floats(int64_t key_size) { return key_size; }

    static void prepare(const Cache&, const float* query, int64_t size, float scale, float* to) {
        for (int64_t i = 0; i < size; ++i) to[i] = query[i] * scale;
    }

    template <class Use>
    static void with_segment(const Attention& op, const CachedSegment<T>& cached, Range keys, bool is_busy,
                             float* scratch, Use use) {
        if (!is_busy && !op.latent) return use(cached);
        WidenedSegment widened(cached.head_size, op.latent, scratch);
        const auto join = [&](int64_t page, float* key) {
            join_halves(cached.head_size, key, [&](int64_t half, int64_t i) INLINED {
                if (half == 0) prefetch(cached.ahead[page], 2 * i * kLanes * sizeof(T));
                return load(cached.pages[page] + half * cached.half_page + i * kLanes);
            });
        };
        op.latent ? widened.widen_latents(keys, join) : widened.widen(cached, keys);
        use(widened);
    }

    static void finish(float*, int64_t) {}
};

template <class Segment>
NEVER_INLINE void attend_strip(const Segment& segment, const Strip& strip) {
    with_constant<kFastRows>(strip.rows, [&](auto rows) {
        attend_segment<decltype(rows)::value>(segment, strip.seen, strip.queries, strip.cap, strip.scores,
                                              strip.partials);
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
