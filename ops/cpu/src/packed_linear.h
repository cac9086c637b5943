// The product with quantized weights.
//
// For each output and row it keeps one float total. Each block first adds its groups' offsets to it, and then
// each group's integer dot product times the group's scale. That order is the same for any number of rows.
#pragma once

#include "linear.h"
#include "packed_inputs.h"

namespace asyncllm::ASYNCLLM_ISA {

// Each group's factors in one block of a panel, as floats: a weight is `scale * (code - centre) + offset`.
struct BlockFactors {
    alignas(64) float scales[kBlockInputs / 16][kLanes], offsets[kBlockInputs / 16][kLanes];
    bool has_offsets;
};

// `centre` is that of integer codes, and 0 for any other.
inline bool needs_offsets(const Encoding& encoding, int centre) {
    const bool stored = encoding.minimum.type != FactorType::none || encoding.zero_point.type != FactorType::none;
    return stored || encoding.zero != centre;
}

template <int GroupInputs>
NEVER_INLINE void read_factors(const Line* block, const Encoding& encoding, int centre, BlockFactors& out) {
    const Vec block_scale = read_factor(block, encoding.block_scale, 0, 1);
    for_each_group<GroupInputs>(block, encoding.scale, 1, [&](unsigned g, Vec scale) INLINED {
        store(out.scales[g], block_scale * scale);
    });
    if (!(out.has_offsets = needs_offsets(encoding, centre))) return;
    const Vec above_zero = broadcast(centre - encoding.zero);
    if (encoding.zero_point.type != FactorType::none)
        return for_each_group<GroupInputs>(block, encoding.zero_point, 0, [&](unsigned g, Vec zero) INLINED {
            store(out.offsets[g], load(out.scales[g]) * (above_zero - zero));
        });
    const Vec negated = read_factor(block, encoding.block_minimum, 0, 1) * broadcast(-1);
    for_each_group<GroupInputs>(block, encoding.minimum, 0, [&](unsigned g, Vec minimum) INLINED {
        store(out.offsets[g], fma(load(out.scales[g]), above_zero, negated * minimum));
    });
}

using Totals = float[kLanes];

template <int Rows, class Inputs>
ALWAYS_INLINE void add_offsets(const BlockFactors& factors, const Inputs* x, int64_t groups, Totals* totals) {
    if (!factors.has_offsets) return;
    Vec sums[Rows];
    UNROLLED for (int r = 0; r < Rows; ++r) sums[r] = load(totals[r]);
    for (int64_t g = 0; g < groups; ++g) {
        const Vec offsets = load(factors.offsets[g]);
        UNROLLED for (int r = 0; r < Rows; ++r) sums[r] = fma(offsets, broadcast(x[r].sums[g]), sums[r]);
    }
    UNROLLED for (int r = 0; r < Rows; ++r) store(totals[r], sums[r]);
}

// The dot products of group `g` with a few rows.
template <int Rows, class Dots, int GroupInputs>
struct GroupDots {
    static constexpr int kOperands = GroupInputs / 4 * Dots::kOperands;
    const InputBlock<Dots, GroupInputs>* x;
    int64_t g;
    Dots dots[Rows];

    // Starting from a constant zero saves each row an addition.
    ALWAYS_INLINE void start(bool centred) {
        UNROLLED for (int r = 0; r < Rows; ++r) dots[r].start(centred ? x[r].terms[g].start : 0);
    }

    ALWAYS_INLINE void add(int index, Words operand) {
        UNROLLED for (int r = 0; r < Rows; ++r) dots[r].add(operand, x[r].values[g] + index * (4 / Dots::kOperands));
    }

    ALWAYS_INLINE void add_to(Totals* totals, const BlockFactors& factors) const {
        const Vec scales = load(factors.scales[g]);
        UNROLLED for (int r = 0; r < Rows; ++r)
            store(totals[r], fma(dots[r].finish(x[r].terms[g].step), scales, load(totals[r])));
    }
};

// Adds one block, whose codes have been unpacked to `operands`.
template <int Rows, bool Centred, class Dots, int GroupInputs>
NEVER_INLINE void add_unpacked(const Line* operands, const BlockFactors& factors,
                               const InputBlock<Dots, GroupInputs>* x, int64_t groups, Totals* totals) {
    // While each group is multiplied, this many bytes of the next rows' activations are fetched.
    constexpr int64_t kShare = Rows * sizeof *x / (kBlockInputs / GroupInputs);
    add_offsets<Rows>(factors, x, groups, totals);
    for (int64_t g = 0; g < groups; ++g) {
        GroupDots<Rows, Dots, GroupInputs> group{x, g, {}};
        UNROLLED for (int64_t byte = 0; byte < kShare; byte += kLineBytes) prefetch(x + Rows, g * kShare + byte);
        group.start(Centred);
        group.add(0, load_words(operands[0]));
        _Pragma("GCC unroll 1") for (int i = 1; i < group.kOperands; ++i) group.add(i, load_words(operands[i]));
        group.add_to(totals, factors);
        operands += group.kOperands;
        asm volatile("" ::: "memory");  // or GCC would keep a second copy of the totals on the stack
    }
}

template <class TheCodes, int GroupInputs>
class PackedProduct {
    using Dots = typename TheCodes::Dots;
    using Inputs = InputBlock<Dots, GroupInputs>;
    static constexpr int kBits = TheCodes::kBits, kCentre = TheCodes::kCentre;
    static constexpr int kGroupsPerPack = kPackInputs / GroupInputs, kOperandsPerPack = kPackQuads * Dots::kOperands;
    static constexpr int64_t kMostTileRows = 264, kMostStreams = 2, kLinesInFlight = 96;
    static constexpr int64_t kStreamedTileBytes = 160 << 10;
    static_assert(sizeof(Inputs) <= (Dots::kOperands == 4 ? 1216 : 704), "see `quantized_input_bytes` in packed.py");

public:
    PackedProduct(const Linear& op, const Step& step) : op_(op), step_(step) {}

    void run() const {
        const int64_t inputs = op_.matrix.inputs, rows = step_.rows, panels = ceil_div(op_.matrix.outputs, kLanes);
        for_rows(step_, 4 * inputs, [&](int64_t row) {
            const float scale = prepare_row(op_.x + row * inputs, op_.matrix, kCentre, x_ + row, rows);
            op_.row_scales[row] = scale * TheCodes::kUnit;
        });
        if (rows <= kFewRows) {
            const int64_t bytes = panels * weights_.panel_lines * kLineBytes;
            const int64_t tiles = std::min(panels, round_up(ceil_div(bytes, kStreamedTileBytes), thread_count(step_)));
            return for_tiles(step_, tiles, [&](int64_t tile, int64_t) {
                const Range own = even_part(panels, tiles, tile);
                const int64_t run = ceil_div(own.size(), step_.weight_streams);
                with_constant<kFewRows>(rows, [&](auto count) {
                    for (int64_t first = own.first; first < own.first + run; ++first)
                        stream_panels<decltype(count)::value>(first, run, own);
                });
            });
        }
        const int64_t parts = ceil_div(rows, kMostTileRows);
        for_tiles(step_, parts * panels, [&](int64_t tile, int64_t) {
            reuse_panel(tile % panels, even_part(rows, parts, tile / panels));
        });
    }

private:
    static ALWAYS_INLINE Words operand(const Line* pack, int index) {
        return Dots::operand(TheCodes::quad(pack, index / Dots::kOperands), index % Dots::kOperands);
    }

    // Each weight is read once, so memory bandwidth is the limit. Most cores read fastest from two long runs at once,
    // so a tile is cut into runs of `run` panels, and this takes one panel of each in turns.
    template <int Rows>
    NEVER_INLINE void stream_panels(int64_t first, int64_t run, Range tile) const {
        alignas(64) Totals totals[kMostStreams][Rows] = {};
        BlockFactors factors[kMostStreams];
        const int64_t count = ceil_div(tile.end - first, run), apart = run * weights_.panel_lines;
        const int64_t factor_lines = encoding_.factor_words, skipped = (tile.size() - run) * weights_.panel_lines;
        // How many bytes past a line of the first run to fetch. At the run's end, that goes on to the next tile.
        const int64_t lines_ahead = step_.weight_streams == 1 ? kLinesInFlight : kLinesInFlight / 2;
        const auto ahead_of = [=, end = weights_.block(tile.first + run, 0)](const Line* line) {
            return (lines_ahead + (end - line > lines_ahead ? 0 : skipped)) * kLineBytes;
        };
        for (int64_t index = 0; index < weights_.blocks; ++index) {
            const Inputs* x = x_ + index * Rows;
            const int64_t groups = weights_.packs_of(index) * kGroupsPerPack;
            const Line* block = weights_.block(first, index);
            for (int64_t p = 0, ahead = ahead_of(block); p < count; ++p) {
                const Line* own = block + p * apart;
                for (int64_t line = 0; line < factor_lines; ++line) prefetch(own + line, ahead);
                read_factors<GroupInputs>(own, encoding_, TheCodes::kIntegerCentre, factors[p]);
                add_offsets<Rows>(factors[p], x, groups, totals[p]);
            }
            const Line* first_pack = block + factor_lines;
            for (int64_t g = 0; g < groups; g += kGroupsPerPack, first_pack += kBits) {
                const int64_t ahead = ahead_of(first_pack);
                _Pragma("GCC unroll 1") for (int64_t p = 0; p < count; ++p) {
                    const Line* pack = first_pack + p * apart;
                    UNROLLED for (int line = 0; line < kBits; ++line) prefetch(pack + line, ahead);
                    UNROLLED for (int half = 0; half < kGroupsPerPack; ++half) {
                        GroupDots<Rows, Dots, GroupInputs> group{x, g + half, {}};
                        group.start(kCentre);
                        UNROLLED_OPERANDS for (int i = 0; i < group.kOperands; ++i)
                            group.add(i, operand(pack, half * group.kOperands + i));
                        group.add_to(totals[p], factors[p]);
                    }
                }
            }
        }
        for (int64_t p = 0; p < count; ++p) write(first + p * run, {0, Rows}, totals[p]);
    }

    // Arithmetic is the limit. The fetching of the next block, and at last of the place for the results, is spread over
    // the work on this one.
    NEVER_INLINE void reuse_panel(int64_t panel, Range rows) const {
        alignas(64) Totals totals[kMostTileRows];
        alignas(64) Line operands[kBlockInputs / 4 * Dots::kOperands];
        BlockFactors factors;
        std::memset(totals, 0, rows.size() * sizeof(Totals));
        const int64_t strips = ceil_div(rows.size(), kTileRows), height = rows.size() / strips;
        const int64_t taller = rows.size() % strips, lines_per_strip = ceil_div(weights_.block_lines, strips);
        for (int64_t index = 0; index < weights_.blocks; ++index) {
            const Line* block = weights_.block(panel, index);
            const int64_t packs = weights_.packs_of(index);
            read_factors<GroupInputs>(block, encoding_, TheCodes::kIntegerCentre, factors);
            const Line* next = block + encoding_.factor_words;
            for (int64_t p = 0; p < packs; ++p, next += kBits)
                UNROLLED_OPERANDS for (int i = 0; i < kOperandsPerPack; ++i)
                    store(operands[p * kOperandsPerPack + i], operand(next, i));
            for (int64_t strip = 0, row = 0; strip < strips; ++strip) {
                const int64_t count = height + (strip < taller), first = rows.first + row;
                for (int64_t line = 0; line < lines_per_strip; ++line)
                    prefetch(next, (strip * lines_per_strip + line) * kLineBytes);
                if (index == weights_.blocks - 1)
                    for (int64_t r = first; r < first + count; ++r)
                        prefetch(op_.out, (r * op_.out_width + panel * kLanes) * sizeof(float));
                const Inputs* x = x_ + index * step_.rows + first;
                with_constant<kTileRows>(count, [&](auto constant) {
                    constexpr int kRows = decltype(constant)::value;
                    add_unpacked<kRows, kCentre != 0>(operands, factors, x, packs * kGroupsPerPack, totals + row);
                });
                if (index == weights_.blocks - 1) write(panel, {first, first + count}, totals + row);
                row += count;
            }
        }
    }

    void write(int64_t panel, Range rows, Totals* totals) const {
        for (int64_t r = 0; r < rows.size(); ++r)
            store(totals[r], load(totals[r]) * broadcast(op_.row_scales[rows.first + r]));
        write_edge(op_, rows.first, rows.size(), panel, 1, totals[0]);
    }

    const Linear& op_;
    const Step& step_;
    const Encoding& encoding_ = op_.matrix.encoding;
    const PackedMatrix weights_{op_.matrix};
    Inputs* const x_ = static_cast<Inputs*>(op_.quantized_x);  // [blocks][rows]
};

}  // namespace asyncllm::ASYNCLLM_ISA
