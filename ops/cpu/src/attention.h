// Attention over the paged cache. This file divides a step's work among threads. segment.h has the arithmetic,
// and scaled_segment.h that for 8-bit KV.
#pragma once

#include "kv.h"
#include "segment.h"

namespace asyncllm::ASYNCLLM_ISA {

// The queries that use one KV head are numbered row by row. A piece is up to kPieceQueries consecutive ones from one
// sequence, so they read the same keys and values. With kBusyQueries or more, it pays to copy those out of the cache
// once for the whole piece.
constexpr int64_t kPieceQueries = 192, kBusyQueries = 36;

struct Piece {
    int64_t head;
    const int32_t* blocks;
    Range queries;
    Range pages;  // the pages that the queries attend to, counted from the start of the sequence
};

// Where one thread's arrays start, in floats. `head_size` is that of a key, which no value exceeds.
struct WorkspaceLayout {
    int64_t scores = 0, partials, widened, totals, queries, size;

    explicit WorkspaceLayout(int64_t head_size)
        : partials(kTileRows * kSegment),
          widened(partials + kTileRows * PartialLayout(head_size).size),
          totals(widened + WidenedSegment::floats(head_size)),
          queries(totals + kPieceQueries * PartialLayout(head_size).size),
          size(queries + kPieceQueries * (round_up(head_size, kLanes) + kLanes)) {}  // a query may have `RowTerms`
};
static_assert(kFastRows <= kTileRows);

// How many floats of scratch attention needs: a workspace for each thread, then room for `run_by_segment` to keep its
// partial results. That room is capped, and a step that would need more uses `run_by_piece`.
inline int64_t attention_scratch(int64_t queries, int64_t context, int64_t head_size, int64_t threads) {
    constexpr int64_t kMostPerThread = 1 << 20;
    const int64_t partials = queries * ceil_div(context, kSegment) * PartialLayout(head_size).size;
    return threads * WorkspaceLayout(head_size).size + (threads > 1 ? std::min(partials, threads * kMostPerThread) : 0);
}

// The `Method` is the arithmetic for one kind of KV. It turns each query into `query_floats` of its own (`prepare`),
// reads a segment's pages (`with_segment`) for `attend_strip` to take with up to `kRows` queries at a time, and
// transforms each finished output in place (`finish`).
template <class Method>
class PagedAttention {
    using T = typename Method::Element;

public:
    PagedAttention(const Attention& op, const Step& step)
        : op_(op),
          step_(step),
          key_size_(op.latent ? 2 * op.cache.head_size : op.cache.head_size),
          value_size_(op.latent ? op.latent : op.cache.head_size),
          query_floats_(Method::query_floats(key_size_)),
          group_(op.query_heads / op.cache.heads),
          partial_(value_size_),
          workspace_(key_size_) {
        for (int64_t sequence = 0; sequence < step.sequences; ++sequence) {
            const Range queries = queries_of(sequence);
            pieces_ += ceil_div(queries.size(), kPieceQueries);
            if (queries.size() > 0) segments_ = std::max(segments_, segments_of(seen_by(queries.end - 1)).end);
        }
    }

    void run() const {
        const int64_t threads = thread_count(step_), tiles = op_.cache.heads * pieces_;
        const int64_t spare = op_.scratch_floats - threads * workspace_.size;
        const bool fits = step_.rows * op_.query_heads * segments_ * partial_.size <= spare;
        if (segments_ == 1 || tiles >= 8 * threads || !fits) return run_by_piece();
        run_by_segment(op_.scratch + threads * workspace_.size);
    }

private:
    // One thread takes all of a piece's segments, and merges their partial results as it goes.
    void run_by_piece() const {
        for_tiles(step_, op_.cache.heads * pieces_, [&](int64_t tile, int64_t thread) {
            const Piece piece = find_piece(tile);
            float* own = op_.scratch + thread * workspace_.size;
            const auto total = [&](int64_t query) {
                return own + workspace_.totals + (query - piece.queries.first) * partial_.size;
            };
            for (int64_t query = piece.queries.first; query < piece.queries.end; ++query)
                start(total(query), piece.head, query);
            const Piece next = find_piece((tile + 1) % (op_.cache.heads * pieces_));
            attend(piece, next, segments_of(seen_by(piece)), own,
                   [&](int64_t query, const float* partial) { partial_.merge(total(query), partial); });
            for (int64_t query = piece.queries.first; query < piece.queries.end; ++query)
                finish(total(query), piece.head, query);
        });
    }

    // When there are too few pieces to keep the threads evenly busy, each segment of a piece is a tile of its own.
    // All partial results are kept, and a second stage merges them.
    void run_by_segment(float* partials) const {
        const auto kept = [&](int64_t head, int64_t query, int64_t segment) {
            return partials + ((head * segments_ + segment) * step_.rows * group_ + query) * partial_.size;
        };
        for_tiles(step_, op_.cache.heads * pieces_ * segments_, [&](int64_t tile, int64_t thread) {
            const Piece piece = find_piece(tile / segments_);
            const Range own = segments_of(seen_by(piece));
            const int64_t segment = tile % segments_;
            if (segment < own.first || segment >= own.end) return;
            attend(piece, piece, {segment, segment + 1}, op_.scratch + thread * workspace_.size,
                   [&](int64_t query, const float* partial) {
                       std::memcpy(kept(piece.head, query, segment), partial, partial_.size * sizeof(float));
                   });
        });
        const int64_t queries = op_.row_starts[step_.sequences] * group_;
        for_tiles(step_, op_.cache.heads * queries, [&](int64_t tile, int64_t thread) {
            const int64_t head = tile / queries, query = tile % queries;
            float* total = op_.scratch + thread * workspace_.size + workspace_.totals;
            start(total, head, query);
            const Range segments = segments_of(seen_by(query));
            for (int64_t i = segments.first; i < segments.end; ++i) partial_.merge(total, kept(head, query, i));
            finish(total, head, query);
        });
    }

    // Calls `use(query, partial)` for each query and each of `segments` that it sees.
    template <class Use>
    void attend(const Piece& piece, const Piece& next, Range segments, float* own, Use use) const {
        const float scale = op_.scale * kLog2E;  // so that the softmax can use exp2 in place of exp
        for (int64_t query = piece.queries.first; query < piece.queries.end; ++query) {
            const float* from = op_.qkv + query / group_ * op_.width + query_head(piece.head, query) * key_size_;
            float* to = own + workspace_.queries + (query - piece.queries.first) * query_floats_;
            Method::prepare(op_.cache, from, key_size_, scale, to);
        }
        const Range seen = seen_by(piece);
        for (int64_t index = segments.first; index < segments.end; ++index)
            Method::with_segment(op_, find_segment(piece, next, index), within(seen, index),
                                 piece.queries.size() >= kBusyQueries, own + workspace_.widened,
                                 [&](const auto& segment) { attend_strips(piece, index, segment, own, use); });
    }

    template <class Segment, class Use>
    void attend_strips(const Piece& piece, int64_t index, const Segment& segment, float* own, Use use) const {
        const int64_t strips = ceil_div(piece.queries.size(), Method::kRows);
        float* partials = own + workspace_.partials;
        for (int64_t strip = 0; strip < strips; ++strip) {
            const Range part = even_part(piece.queries.size(), strips, strip);
            const int64_t first = piece.queries.first + part.first;
            Range seen[Method::kRows];
            for (int64_t r = 0; r < part.size(); ++r) seen[r] = within(seen_by(first + r), index);
            const float* queries = own + workspace_.queries + part.first * query_floats_;
            const float cap = op_.cap * kLog2E;
            attend_strip(segment, Strip{part.size(), seen, queries, cap, own + workspace_.scores, partials});
            for (int64_t r = 0; r < part.size(); ++r)
                if (seen[r].size() > 0) use(first + r, partials + r * partial_.size);
        }
    }

    // Finds a segment's pages, and for each a later page to prefetch. Past the end of `piece`, those come from `next`,
    // which is the piece that this thread will most likely take next.
    CachedSegment<T> find_segment(const Piece& piece, const Piece& next, int64_t index) const {
        CachedSegment<T> segment;
        segment.head_size = op_.cache.head_size;
        segment.half_page = half_page(op_.cache);
        const int64_t first = index * kSegmentPages, lead = std::min(piece.pages.size(), kSegmentPages);
        const Range own{std::max(piece.pages.first, first), std::min(piece.pages.end, first + kSegmentPages)};
        for (int64_t page = own.first; page < own.end; ++page) {
            const int64_t over = page + lead - piece.pages.end;
            segment.pages[page - first] = page_of(piece, page);
            const int64_t of_next = std::min(next.pages.first + over, next.pages.end - 1);
            segment.ahead[page - first] = over < 0 ? page_of(piece, page + lead) : page_of(next, of_next);
        }
        // The keys of a piece's first segment may not have been prefetched yet.
        if (own.first == piece.pages.first)
            for (int64_t page = own.first; page < own.end; ++page)
                for (int64_t byte = 0; byte < segment.half_page * int64_t(sizeof(T)); byte += kLineBytes)
                    prefetch(segment.pages[page - first], byte);
        return segment;
    }

    const T* page_of(const Piece& piece, int64_t page) const {
        const uint32_t position = page * kLanes, block_size = op_.cache.block_size;
        const int32_t block = piece.blocks[position / block_size];
        return find_page<T>(op_.cache, block, op_.layer, piece.head, position % block_size);
    }

    // A sequence's later pieces see more keys and take longer. They come first, so that a stage ends on short tiles.
    Piece find_piece(int64_t tile) const {
        for (int64_t sequence = 0, index = tile % pieces_;; ++sequence) {
            const Range queries = queries_of(sequence);
            const int64_t pieces = ceil_div(queries.size(), kPieceQueries);
            if (index < pieces) {
                const Range part = even_part(queries.size(), pieces, pieces - 1 - index);
                const int32_t* blocks = op_.block_tables + op_.table_starts[sequence];
                const Range own{queries.first + part.first, queries.first + part.end};
                const Range pages{seen_by(own.first).first / kLanes, ceil_div(seen_by(own.end - 1).end, kLanes)};
                return {tile / pieces_, blocks, own, pages};
            }
            index -= pieces;
        }
    }

    Range queries_of(int64_t sequence) const {
        return {op_.row_starts[sequence] * group_, op_.row_starts[sequence + 1] * group_};
    }

    // The positions of the keys that a query attends to.
    Range seen_by(int64_t query) const {
        const int64_t row = query / group_, own_end = op_.positions[row] + 1;
        const int64_t first = op_.window > 0 ? std::max<int64_t>(own_end - op_.window, 0) : 0;
        if (!op_.lengths) return {first, own_end};
        const int64_t length = op_.lengths[row];
        return {first, op_.window > 0 ? std::min(own_end + op_.window - 1, length) : length};
    }

    Range seen_by(const Piece& piece) const {
        return {seen_by(piece.queries.first).first, seen_by(piece.queries.end - 1).end};
    }

    static Range segments_of(Range seen) { return {seen.first / kSegment, ceil_div(seen.end, kSegment)}; }

    static Range within(Range seen, int64_t segment) {
        const auto clip = [&](int64_t key) { return std::clamp<int64_t>(key - segment * kSegment, 0, kSegment); };
        return {clip(seen.first), clip(seen.end)};
    }

    int64_t query_head(int64_t head, int64_t query) const { return head * group_ + query % group_; }

    void start(float* total, int64_t head, int64_t query) const {
        if (!op_.sinks) return partial_.clear(total);
        partial_.start_with_sink(total, op_.sinks[query_head(head, query)] * float(kLog2E));
    }

    void finish(const float* total, int64_t head, int64_t query) const {
        float* out = op_.out + (query / group_ * op_.query_heads + query_head(head, query)) * value_size_;
        partial_.finish(total, value_size_, out);
        Method::finish(out, value_size_);
    }

    const Attention& op_;
    const Step& step_;
    const int64_t key_size_, value_size_, query_floats_, group_;
    const PartialLayout partial_;
    const WorkspaceLayout workspace_;
    int64_t pieces_ = 0, segments_ = 0;  // the pieces of each KV head, and the segments of the longest sequence
};

}  // namespace asyncllm::ASYNCLLM_ISA
