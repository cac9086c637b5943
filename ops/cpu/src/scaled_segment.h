// Attention of a few queries over one segment of 8-bit KV. It gives the partial results that segment.h describes.
//
// The codes are multiplied as they are. A key's scale multiplies its score, and a value's scale multiplies its weight
// in the softmax. With int8, the query and those weights are rounded to bytes too, and both products are in integers.
//
// Codes are never NaN, so a position that a query does not see can take part with a weight of 0. Only its scales have
// to be kept out.
#pragma once

#include ASYNCLLM_DOTS_HEADER
#include "scaled_kv.h"
#include "segment.h"

namespace asyncllm::ASYNCLLM_ISA {

static_assert(kScaledRows <= kTileRows, "the workspace has scores and partials for no more");

// What turns the sum of a row's products into a float: where that sum starts, and what it is then multiplied by.
struct RowTerms {
    int32_t start;
    float scale;
};

// A prepared query has its `RowTerms` in a line of their own, and then its elements, padded with zeros.
inline int64_t scaled_query_floats(int64_t head_size) { return kLanes + round_up(head_size, kLanes); }

// Weights are rounded down after a fraction is added that depends on their position alone, and the fractions are spread
// evenly. Rounding to the nearest would lose all the many small weights beside a large one, such as an attention sink.
// 159/256 is near the golden ratio, so any run of positions gets an even spread. At 2^15 a float's last place is 1/256,
// so after the addition, bits 8 to 15 hold the code.
struct Dither {
    alignas(64) float offsets[kSegment] = {};

    constexpr Dither() {
        for (int i = 0; i < kSegment; ++i) offsets[i] = 0x1p15f + (159 * i + 128) % 256 / 256.0f;
    }
};

inline constexpr Dither kDither;

struct Int8Arithmetic {
    using KeyDots = WideDots;
    using ValueDots = UnsignedDots;

    template <class Dots>
    static ALWAYS_INLINE Words operand(const uint8_t* line, int index) {
        return Dots::operand(load_words(reinterpret_cast<const uint32_t*>(line)), index);
    }

    // Where a sum must start to cancel the codes' centre. The lanes of `inputs` add up to the sum of the row's inputs.
    template <class Dots>
    static ALWAYS_INLINE int32_t start_of_sum(Words inputs) {
        const int32_t sums[] = {int32_t(sum_of(signed_to_float(inputs))), 0};
        return Dots::terms(sums, kCodeCentre, 1).start;
    }

    // The sums as floats, which is `finish` with a step of 1.
    template <class Dots>
    static ALWAYS_INLINE Vec total(const Dots& dots) {
        constexpr int32_t kNoSums[2] = {};
        return dots.finish(Dots::terms(kNoSums, 0, 1).step);
    }

    static ALWAYS_INLINE Vec power_of_two(Vec x) { return rough_exp2(x); }

    static RowTerms prepare(const float* query, int64_t size, float scale, KeyDots::Input* to) {
        alignas(64) uint32_t codes[kLargestScaledHead];
        const float step = encode_head(query, size, KvFormat::int8, codes);
        Words sums = same_words(0);
        for (int64_t i = 0; i < size; i += kLanes) {
            store_low_bits(to + i, load_words(codes + i));
            sums = sums + load_words(codes + i);
        }
        return {start_of_sum<KeyDots>(sums), step * scale};
    }

    // Rounds a query's weights to bytes. `largest` is NaN if any of them is, and then so is the scale.
    static ALWAYS_INLINE RowTerms round(const float* weights, Range keys, float largest, ValueDots::Input* to) {
        const Vec factor = broadcast(255 / largest);
        Words sums = same_words(0);
        _Pragma("GCC unroll 4") for (int64_t i = keys.first; i < keys.end; i += kLanes) {
            const Words codes = as_words(fma(load(weights + i), factor, load(kDither.offsets + i))) >> 8;
            store_low_bits(to + i, sizeof *to == 1 ? codes : codes & 255);
            sums = sums + (codes & 255);
        }
        return {start_of_sum<ValueDots>(sums), largest * (1.0f / 255)};
    }
};

struct Fp8Arithmetic {
    struct Dots {
        using Input = float;
        static constexpr int kOperands = 4;
        Vec sums;

        ALWAYS_INLINE void start(int32_t) { sums = broadcast(0); }
        ALWAYS_INLINE void add(Vec operand, const float* x) { sums = fma(broadcast(*x), operand, sums); }
    };

    using KeyDots = Dots;
    using ValueDots = Dots;

    template <class>
    static ALWAYS_INLINE Vec operand(const uint8_t* line, int index) {
        return load(reinterpret_cast<const ShrunkE4m3*>(line) + index * kLanes);
    }

    static ALWAYS_INLINE Vec total(const Dots& dots) { return dots.sums; }

    static ALWAYS_INLINE Vec power_of_two(Vec x) { return exp2(x); }

    static RowTerms prepare(const float* query, int64_t size, float scale, float* to) {
        store(to + (size - 1) / kLanes * kLanes, broadcast(0));
        turn(query, size, 1, to);
        return {0, kE4m3Unit * scale};
    }

    static ALWAYS_INLINE RowTerms round(const float* weights, Range keys, float, float* to) {
        for (int64_t i = keys.first; i < keys.end; i += kLanes) store(to + i, load(weights + i));
        return {0, kE4m3Unit};
    }
};

// Entries outside the range that the queries see repeat the nearest page inside it, so a tile may read any of them. The
// pages `ahead` are prefetched, as a `CachedSegment` does.
struct ScaledSegment {
    KvFormat format;
    int64_t head_size, half_page;
    const uint8_t *pages[kSegmentPages], *ahead[kSegmentPages];
};

// How many panels fit in the registers beside that many rows. Only on AVX-512 is a vector one register.
constexpr int scaled_panels(int rows) { return kRegisters == 1 ? 4 : rows <= 2 && kScaledRows > 1 ? 2 : 1; }

// Adds the products of one line of each panel with four inputs of each row.
template <class Arithmetic, class Dots, int Rows, int Panels, class Line>
ALWAYS_INLINE void add_line(Dots (&dots)[Rows][Panels], const typename Dots::Input* x, int64_t x_stride, Line line) {
    const auto add_operands = [&](int64_t index) INLINED {
        decltype(Arithmetic::template operand<Dots>(nullptr, 0)) operands[Panels];
        UNROLLED for (int p = 0; p < Panels; ++p) operands[p] = Arithmetic::template operand<Dots>(line(p), index);
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < Panels; ++p)
            dots[r][p].add(operands[p], x + r * x_stride + index * (4 / Dots::kOperands));
    };
    // With many rows, GCC 12 would run out of registers in the unrolled loop.
    if constexpr (Rows <= kFewRows) {
        UNROLLED_OPERANDS for (int64_t index = 0; index < Dots::kOperands; ++index) add_operands(index);
    } else {
        _Pragma("GCC unroll 1") for (int64_t index = 0; index < Dots::kOperands; ++index) add_operands(index);
    }
}

template <class Arithmetic, int Rows>
NEVER_INLINE void score_codes(const ScaledSegment& segment, Range keys, const float* queries, float* scores) {
    using Dots = typename Arithmetic::KeyDots;
    using Input = typename Dots::Input;
    constexpr int kPanels = scaled_panels(Rows);
    const int64_t half_page = segment.half_page, stride = scaled_query_floats(segment.head_size);
    const auto terms = [&](int r) INLINED { return reinterpret_cast<const RowTerms*>(queries + r * stride); };
    for (int64_t page = keys.first / kLanes / kPanels * kPanels; page * kLanes < keys.end; page += kPanels) {
        const uint8_t* const* pages = segment.pages + page;
        Dots dots[Rows][kPanels];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < kPanels; ++p)
            dots[r][p].start(terms(r)->start);
        const Input* x = reinterpret_cast<const Input*>(queries + kLanes);
        int64_t byte = 0;
        do {
            UNROLLED for (int p = 0; p < kPanels; ++p) prefetch(pages[p], half_page + byte);
            add_line<Arithmetic>(dots, x, stride * (sizeof(float) / sizeof(Input)),
                                 [&](int p) INLINED { return pages[p] + byte; });
            x += 4;
        } while ((byte += kLineBytes) < half_page - kLineBytes);
        UNROLLED for (int p = 0; p < kPanels; ++p) {
            prefetch(pages[p], half_page + byte);
            prefetch(segment.ahead[page + p], byte);  // its keys' scales. `sum_codes` fetches the codes
            const Vec scales = load(scales_of(pages[p], half_page));
            UNROLLED for (int r = 0; r < Rows; ++r)
                store(scores + r * kSegment + (page + p) * kLanes,
                      Arithmetic::total(dots[r][p]) * (scales * broadcast(terms(r)->scale)));
        }
    }
}

// Turns the scores of `keys`, which are whole pages, into `weights`, and gives each partial their sum and the best
// score. Each step takes all rows in turn, so that one row's work fills the time that another's waits for a maximum.
template <class Arithmetic>
NEVER_INLINE void weigh(const ScaledSegment& segment, Range keys, const Strip& strip,
                        typename Arithmetic::ValueDots::Input* weights, RowTerms* terms) {
    const PartialLayout layout(segment.head_size);
    const auto hide_unseen = [&](int64_t r, float* row, float filler) {
        std::fill(row + keys.first, row + std::clamp(strip.seen[r].first, keys.first, keys.end), filler);
        std::fill(row + std::clamp(strip.seen[r].end, keys.first, keys.end), row + keys.end, filler);
    };
    float bests[kScaledRows] = {}, largest[kScaledRows] = {};
    for (int64_t r = 0; r < strip.rows; ++r) {
        float* scores = strip.scores + r * kSegment;
        if (strip.cap > 0)
            for (int64_t i = keys.first; i < keys.end; i += kLanes)
                store(scores + i, soft_capped(load(scores + i), strip.cap));
        if (strip.seen[r].size() < keys.size()) hide_unseen(r, scores, -kInfinity);
        Vec best = broadcast(-kInfinity);
        _Pragma("GCC unroll 4") for (int64_t i = keys.first; i < keys.end; i += kLanes)
            best = max(load(scores + i), best);
        bests[r] = max_of(best);
    }

    alignas(64) float all_scales[kSegment], seen_scales[kSegment];
    for (uint64_t i = keys.first; i < uint64_t(keys.end); i += kLanes)
        store(all_scales + i, load(scales_of(segment.pages[i / kLanes] + segment.half_page, segment.half_page)));
    for (int64_t r = 0; r < strip.rows; ++r) {
        float *scores = strip.scores + r * kSegment, *scales = all_scales;
        if (strip.seen[r].size() < keys.size()) {
            scales = seen_scales;
            for (int64_t i = keys.first; i < keys.end; i += kLanes) store(scales + i, load(all_scales + i));
            hide_unseen(r, scales, 0);
        }
        const Vec best = broadcast(bests[r]);
        Vec sum = broadcast(0);
        Words top = as_words(broadcast(0x1p-100f));  // so that dividing by it can't overflow
        _Pragma("GCC unroll 2") for (int64_t i = keys.first; i < keys.end; i += kLanes) {
            const Vec weight = Arithmetic::power_of_two(load(scores + i) - best);
            const Vec scaled = weight * load(scales + i);
            store(scores + i, scaled);
            sum = sum + weight;
            top = max(top, as_words(scaled));
        }
        largest[r] = largest_as_float(top);
        float* partial = strip.partials + r * layout.size;
        store(partial + layout.weights, sum);
        partial[layout.best] = bests[r];
    }
    for (int64_t r = 0; r < strip.rows; ++r)
        terms[r] = Arithmetic::round(strip.scores + r * kSegment, keys, largest[r], weights + r * kSegment);
}

template <class Arithmetic, int Rows>
NEVER_INLINE void sum_codes(const ScaledSegment& segment, Range keys,
                            const typename Arithmetic::ValueDots::Input* weights, const RowTerms* terms,
                            float* partials) {
    constexpr int kPanels = scaled_panels(Rows);
    const PartialLayout layout(segment.head_size);
    const int64_t half_page = segment.half_page;
    for (int64_t first = 0; first < layout.weights; first += kPanels * kLanes) {
        int64_t columns[kPanels];  // past the head's end, its last panel is summed again
        UNROLLED for (int p = 0; p < kPanels; ++p) columns[p] = std::min(first + p * kLanes, layout.weights - kLanes);
        typename Arithmetic::ValueDots dots[Rows][kPanels];
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < kPanels; ++p)
            dots[r][p].start(terms[r].start);
        uint64_t key = keys.first;
        do {
            const uint64_t page = key / kLanes, byte = key % kLanes * kLanes;
            const uint8_t *values = segment.pages[page] + half_page + byte, *ahead = segment.ahead[page] + byte;
            UNROLLED for (int p = 0; p < kPanels; ++p) prefetch(ahead, columns[p] * kLanes);
            add_line<Arithmetic>(dots, weights + key, kSegment,
                                 [&](int p) INLINED { return values + columns[p] * kLanes; });
        } while ((key += 4) < uint64_t(keys.end));
        UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int p = 0; p < kPanels; ++p)
            store(partials + r * layout.size + columns[p], Arithmetic::total(dots[r][p]) * broadcast(terms[r].scale));
    }
}

template <class Arithmetic>
void attend_codes(const ScaledSegment& segment, const Strip& strip) {
    const Range seen{strip.seen[0].first, strip.seen[strip.rows - 1].end};
    if (seen.size() == 0) return;
    const Range keys{seen.first / kLanes * kLanes, round_up(seen.end, kLanes)};
    alignas(64) typename Arithmetic::ValueDots::Input weights[kScaledRows * kSegment];
    RowTerms terms[kScaledRows];
    with_constant<kScaledRows>(strip.rows, [&](auto rows) {
        score_codes<Arithmetic, decltype(rows)::value>(segment, keys, strip.queries, strip.scores);
        weigh<Arithmetic>(segment, keys, strip, weights, terms);
        sum_codes<Arithmetic, decltype(rows)::value>(segment, keys, weights, terms, strip.partials);
    });
}

inline void attend_strip(const ScaledSegment& segment, const Strip& strip) {
    if (segment.format == KvFormat::int8) return attend_codes<Int8Arithmetic>(segment, strip);
    attend_codes<Fp8Arithmetic>(segment, strip);
}

// Queries are turned as the keys were, and the sums of turned values are turned back.
struct ScaledMethod {
    using Element = uint8_t;
    static constexpr int kRows = kScaledRows;

    static int64_t query_floats(int64_t key_size) { return scaled_query_floats(key_size); }

    NEVER_INLINE static void prepare(const Cache& cache, const float* query, int64_t size, float scale, float* to) {
        scale /= turn_size(size);
        *reinterpret_cast<RowTerms*>(to) =
            cache.format == KvFormat::int8
                ? Int8Arithmetic::prepare(query, size, scale, reinterpret_cast<WideDots::Input*>(to + kLanes))
                : Fp8Arithmetic::prepare(query, size, scale, to + kLanes);
    }

    template <class Use>
    static void with_segment(const Attention& op, const CachedSegment<uint8_t>& cached, Range keys, bool is_busy,
                             float* scratch, Use use) {
        ScaledSegment segment;
        read(op.cache.format, cached, keys, is_busy ? scratch : nullptr, segment);
        use(segment);
    }

    static void finish(float* out, int64_t size) { turn(out, size, 1.0f / turn_size(size), out); }

private:
    // One head's pages may all fall into the same few sets of the CPU's caches, so a busy segment is read from a copy.
    NEVER_INLINE static void read(KvFormat format, const CachedSegment<uint8_t>& cached, Range keys, float* copy,
                                  ScaledSegment& segment) {
        segment.format = format;
        segment.head_size = cached.head_size;
        segment.half_page = cached.half_page;
        const int64_t first = keys.first / kLanes, last = (keys.end - 1) / kLanes, page_bytes = 2 * cached.half_page;
        for (int64_t page = first; page <= last; ++page) {
            const uint8_t *from = cached.pages[page], *ahead = cached.ahead[page];
            if (copy) {
                uint8_t* to = reinterpret_cast<uint8_t*>(copy) + page * page_bytes;
                for (int64_t byte = 0; byte < page_bytes; byte += kLineBytes) {
                    prefetch(ahead, byte);
                    std::memcpy(to + byte, from + byte, kLineBytes);
                }
                from = ahead = to;
            }
            segment.pages[page] = from;
            segment.ahead[page] = ahead;
        }
        for (const uint8_t** pages : {segment.pages, segment.ahead}) {
            std::fill(pages, pages + first, pages[first]);
            std::fill(pages + last + 1, pages + kSegmentPages, pages[last]);
        }
    }
};

}  // namespace asyncllm::ASYNCLLM_ISA
