// The product with quantized weights.
//
// For each output and row it keeps one float total. Each block first takes its minimums off the total, and then adds
// each group's integer dot product times the group's scale. That order is the same for any number of rows.
#pragma once

#include "linear.h"
#include "packed_inputs.h"

namespace asyncllm::ASYNCLLM_ISA {

// Each group's factors in one block of a panel, as floats: a weight is `scale * centred code + offset`.
struct BlockFactors {
    alignas(64) float scales[kBlockInputs / 16][kLanes], offsets[kBlockInputs / 16][kLanes];
};

inline bool has_offsets(const Encoding& encoding) {
    if (encoding.minimum.type != FactorType::none || encoding.zero_point.type != FactorType::none) return true;
    return encoding.codes == Codes::integer && encoding.zero != 1 << (encoding.code_bits - 1);
}

template <int GroupInputs>
NEVER_INLINE void read_factors(const Line* block, const Encoding& encoding, bool offsets, BlockFactors& out) {
    const auto for_groups = [&](const Factor& factor, auto use) __attribute__((always_inline)) {
        const int sharing = __builtin_ctz(unsigned(factor.span) / GroupInputs);
        with_factor(block, factor, [&](auto read) __attribute__((always_inline)) {
            _Pragma("GCC unroll 2") for (unsigned g = 0; g < kBlockInputs / GroupInputs; ++g) use(g, read(g >> sharing));
        });
    };
    Vec outer;
    const auto read_outer = [&](auto read) __attribute__((always_inline)) { outer = read(0); };
    with_factor(block, encoding.block_scale, read_outer);
    for_groups(encoding.scale, [&](unsigned g, Vec scale) { store(out.scales[g], outer * scale); });
    if (!offsets) return;
    const Vec centre = broadcast((1 << (encoding.code_bits - 1)) - encoding.zero);
    if (encoding.zero_point.type != FactorType::none)
        return for_groups(encoding.zero_point,
                          [&](unsigned g, Vec zero) { store(out.offsets[g], load(out.scales[g]) * (centre - zero)); });
    with_factor(block, encoding.block_minimum, read_outer);
    outer = outer * broadcast(encoding.minimum.type == FactorType::none ? 0 : -1);
    for_groups(encoding.minimum, [&](unsigned g, Vec minimum) {
        store(out.offsets[g], fma(load(out.scales[g]), centre, outer * minimum));
    });
}

template <int Rows, class Inputs>
ALWAYS_INLINE void add_offsets(const BlockFactors& factors, const Inputs* x, int64_t groups, float (*totals)[kLanes]) {
    Vec sums[Rows];
    UNROLLED for (int r = 0; r < Rows; ++r) sums[r] = load(totals[r]);
    for (int64_t g = 0; g < groups; ++g) {
        const Vec offsets = load(factors.offsets[g]);
        UNROLLED for (int r = 0; r < Rows; ++r) sums[r] = fma(offsets, broadcast(x[r].sums[g]), sums[r]);
    }
    UNROLLED for (int r = 0; r < Rows; ++r) store(totals[r], sums[r]);
}

// The one inner loop. `operand(index)` gives the group's weights in the form that `Dots::add` takes.
template <int Rows, class Dots, int GroupInputs, class Operand>
ALWAYS_INLINE void add_group(Operand operand, const BlockFactors& factors, const InputBlock<Dots, GroupInputs>* x,
                             int64_t g, float (*totals)[kLanes]) {
    Dots dots[Rows];
    UNROLLED for (int r = 0; r < Rows; ++r) dots[r].start(x[r].terms[g]);
    UNROLLED_OPERANDS for (int i = 0; i < GroupInputs / 4 * Dots::kOperands; ++i) {
        const Words weights = operand(i);
        UNROLLED for (int r = 0; r < Rows; ++r) dots[r].add(weights, x[r].values[g] + i * (4 / Dots::kOperands));
    }
    const Vec scales = load(factors.scales[g]);
    UNROLLED for (int r = 0; r < Rows; ++r) store(totals[r], fma(dots[r].finish(x[r].terms[g]), scales, load(totals[r])));
}

// One block of a panel, with its codes unpacked.
template <class Dots>
struct UnpackedBlock {
    alignas(64) Line operands[kBlockInputs / 4 * Dots::kOperands];
};

template <int Rows, class Dots, int GroupInputs>
NEVER_INLINE void add_unpacked(const UnpackedBlock<Dots>& block, const BlockFactors& factors, bool offsets,
                               const InputBlock<Dots, GroupInputs>* x, int64_t groups, float (*totals)[kLanes]) {
    if (offsets) add_offsets<Rows>(factors, x, groups, totals);
    for (int64_t g = 0; g < groups; ++g) {
        const Line* operands = block.operands + g * (GroupInputs / 4 * Dots::kOperands);
        add_group<Rows>([&](int i) { return load_words(operands[i]); }, factors, x, g, totals);
    }
}

template <class TheCodes, int GroupInputs>
class PackedProduct {
    using Dots = typename TheCodes::Dots;
    using Inputs = InputBlock<Dots, GroupInputs>;
    static constexpr int kBits = TheCodes::kBits, kOperands = Dots::kOperands;
    static constexpr int kGroupsPerPack = kPackedInputs / GroupInputs;
    // Up to this many rows, codes are unpacked in registers. For more, it pays to unpack them once into the L1 cache.
    static constexpr int kFewRows = 3;
    static constexpr int64_t kMostTileRows = 132;
    static_assert(sizeof(Inputs) <= (kOperands == 4 ? 1216 : 704), "update `quantized_input_bytes` in packed.py");

public:
    PackedProduct(const Linear& op, const Step& step) : op_(op), step_(step) {}

    void run() const {
        const int64_t inputs = op_.matrix.inputs, panels = ceil_div(op_.matrix.outputs, kLanes);
        for_rows(step_, 4 * inputs, [&](int64_t row) {
            const float scale = prepare_row(op_.x + row * inputs, op_.matrix, TheCodes::kCentre, x_ + row, step_.rows);
            op_.row_scales[row] = scale * TheCodes::kUnit;
        });
        if (step_.rows <= kFewRows)
            return with_constant<kFewRows>(step_.rows, [&](auto rows) {
                for_tiles(step_, panels, [&](int64_t panel, int64_t) { stream_panel<decltype(rows)::value>(panel); });
            });
        const int64_t parts = ceil_div(step_.rows, kMostTileRows);
        for_tiles(step_, parts * panels, [&](int64_t tile, int64_t) {
            reuse_panel(tile % panels, even_part(step_.rows, parts, tile / panels));
        });
    }

private:
    static ALWAYS_INLINE Words operand(const Line* pack, int index) {
        return Dots::operand(TheCodes::quad(pack, index / kOperands), index % kOperands);
    }

    // Each weight is read once, so memory bandwidth is the limit.
    template <int Rows>
    NEVER_INLINE void stream_panel(int64_t panel) const {
        constexpr int64_t kBytesInFlight = 4096;
        alignas(64) float totals[Rows][kLanes] = {};
        BlockFactors factors;
        for (int64_t index = 0; index < weights_.blocks; ++index) {
            const Line* block = weights_.block(panel, index);
            const Inputs* x = x_ + index * Rows;
            const int64_t packs = ceil_div(weights_.inputs_of(index), kPackedInputs);
            for (int64_t line = 0; line < encoding_.factor_words; ++line) prefetch(block + line, kBytesInFlight);
            read_factors<GroupInputs>(block, encoding_, offsets_, factors);
            if (offsets_) add_offsets<Rows>(factors, x, packs * kGroupsPerPack, totals);
            const Line* pack = block + encoding_.factor_words;
            for (int64_t g = 0; g < packs * kGroupsPerPack; g += kGroupsPerPack, pack += kBits) {
                UNROLLED for (int line = 0; line < kBits; ++line) prefetch(pack + line, kBytesInFlight);
                UNROLLED for (int half = 0; half < kGroupsPerPack; ++half) {
                    const auto own = [&](int i) { return operand(pack, half * GroupInputs / 4 * kOperands + i); };
                    add_group<Rows>(own, factors, x, g + half, totals);
                }
            }
        }
        write(panel, {0, Rows}, totals);
    }

    // Arithmetic is the limit. The fetching of the next block is spread over the work on this one.
    NEVER_INLINE void reuse_panel(int64_t panel, Range rows) const {
        alignas(64) float totals[kMostTileRows][kLanes];
        std::memset(totals, 0, rows.size() * sizeof totals[0]);
        BlockFactors factors;
        UnpackedBlock<Dots> unpacked;
        const int64_t strips = ceil_div(rows.size(), kTileRows), lines_per_strip = ceil_div(weights_.block_lines, strips);
        const int64_t height = rows.size() / strips, taller = rows.size() % strips;
        for (int64_t index = 0; index < weights_.blocks; ++index) {
            const Line* block = weights_.block(panel, index);
            const int64_t packs = ceil_div(weights_.inputs_of(index), kPackedInputs);
            read_factors<GroupInputs>(block, encoding_, offsets_, factors);
            const Line* pack = block + encoding_.factor_words;
            for (int64_t p = 0; p < packs; ++p, pack += kBits)
                UNROLLED_OPERANDS for (int i = 0; i < kPackedQuads * kOperands; ++i)
                    store(unpacked.operands[p * kPackedQuads * kOperands + i], operand(pack, i));
            for (int64_t strip = 0, row = 0; strip < strips; row += height + (strip++ < taller)) {
                for (int64_t line = 0; line < lines_per_strip; ++line)
                    prefetch(pack, (strip * lines_per_strip + line) * kLineBytes);
                with_constant<kTileRows>(height + (strip < taller), [&](auto count) {
                    const Inputs* x = x_ + index * step_.rows + rows.first + row;
                    add_unpacked<decltype(count)::value>(unpacked, factors, offsets_, x, packs * kGroupsPerPack, totals + row);
                });
            }
        }
        write(panel, rows, totals);
    }

    void write(int64_t panel, Range rows, float (*totals)[kLanes]) const {
        for (int64_t r = 0; r < rows.size(); ++r)
            store(totals[r], load(totals[r]) * broadcast(op_.row_scales[rows.first + r]));
        write_edge(op_, rows.first, rows.size(), panel, 1, totals[0]);
    }

    const Linear& op_;
    const Step& step_;
    const Encoding& encoding_ = op_.matrix.encoding;
    const PackedMatrix weights_{op_.matrix};
    const bool offsets_ = has_offsets(encoding_);
    Inputs* const x_ = static_cast<Inputs*>(op_.quantized_x);  // [blocks][rows]
};

}  // namespace asyncllm::ASYNCLLM_ISA
