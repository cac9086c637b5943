// Reads codes and factors out of quantized weights. ops/formats/packed.py describes the layout, and encoding.py there
// what the numbers mean.
#pragma once

#include ASYNCLLM_DOTS_HEADER
#include "abi.h"

namespace asyncllm::ASYNCLLM_ISA {

// A pack is the lines that hold 32 codes. A group is the 16 or 32 inputs that are summed before they are scaled.
constexpr int64_t kBlockInputs = 256, kPackInputs = 32, kPackQuads = kPackInputs / 4;
constexpr uint32_t kEachByte = 0x01010101;

// One word of a row, for each of a panel's rows.
using Line = uint32_t[kLanes];

struct PackedMatrix {
    const Matrix& matrix;
    const int64_t blocks = ceil_div(matrix.inputs, kBlockInputs);
    const int64_t block_lines = matrix.encoding.factor_words + kBlockInputs / kPackInputs * matrix.encoding.code_bits;
    const int64_t panel_lines =
        blocks * matrix.encoding.factor_words + ceil_div(matrix.inputs, kPackInputs) * matrix.encoding.code_bits;

    Line* block(int64_t panel, int64_t index) const {
        return static_cast<Line*>(matrix.panels) + panel * panel_lines + index * block_lines;
    }

    // The last block may have fewer.
    int64_t packs_of(int64_t index) const {
        return ceil_div(std::min(kBlockInputs, matrix.inputs - index * kBlockInputs), kPackInputs);
    }
};

// The input that a column of the packed weights belongs to.
inline int64_t input_of(const Matrix& matrix, int64_t column) {
    return matrix.input_order ? matrix.input_order[column] : column;
}

// The codes of four inputs, a byte each, from the lines that hold 32.
ALWAYS_INLINE Words read_quad(const Line* lines, int bits, int quad) {
    const int low_bits = bits == 8 ? 8 : bits >= 4 ? 4 : 2, high_bits = bits - low_bits;
    const uint32_t low_mask = ((1 << low_bits) - 1) * kEachByte, all_mask = ((1 << bits) - 1) * kEachByte;
    const Words low = (load_words(lines[quad % low_bits]) >> quad / low_bits * low_bits) & low_mask;
    if (!high_bits) return low;
    const Words plane = load_words(lines[low_bits + quad % high_bits]);
    const int rise = low_bits - quad / high_bits * high_bits;
    return low ^ ((rise > 0 ? plane << rise : plane >> -rise) & (all_mask ^ low_mask));
}

// An E4M3 float, divided by 256. Its bits are moved into a float16, whose exponent has a bias that is 8 larger.
ALWAYS_INLINE Vec shrunk_e4m3(Words words, int first_bit) {
    return low_halves_to_float((signed_field(words, first_bit, 8) << 7) & 0xBFFF);
}

// Calls `use(bits, convert)`. `bits` is the size of one value, as a constant, and `convert(words, first_bit)` reads
// one. So the choice of type is made once, outside the caller's loop.
template <class Use>
ALWAYS_INLINE void with_factor_type(FactorType type, Use use) {
    constexpr std::integral_constant<unsigned, 32> word;
    constexpr std::integral_constant<unsigned, 16> half;
    constexpr std::integral_constant<unsigned, 8> byte;
    constexpr std::integral_constant<unsigned, 4> nibble;
    const auto e8m0 = [](Words w, int at) { return max(as_floats((w >> at & 255) << 23), broadcast(0x1p-127f)); };
    const auto int8 = [](Words w, int at) { return signed_to_float(signed_field(w, at, 8)); };
    switch (type) {
        case FactorType::float32: return use(word, [](Words w, int) { return as_floats(w); });
        case FactorType::bfloat16: return use(half, [](Words w, int at) { return as_floats(w >> at << 16); });
        case FactorType::float16: return use(half, [](Words w, int at) { return low_halves_to_float(w >> at); });
        case FactorType::e4m3: return use(byte, [](Words w, int at) { return shrunk_e4m3(w, at) * broadcast(256); });
        case FactorType::e8m0: return use(byte, e8m0);
        case FactorType::int8: return use(byte, int8);
        case FactorType::uint8: return use(byte, [](Words w, int at) { return signed_to_float(w >> at & 255); });
        case FactorType::uint4: return use(nibble, [](Words w, int at) { return signed_to_float(w >> at & 15); });
        case FactorType::none: __builtin_unreachable();
    }
}

// The factor's value of that index in this block, or `absent` if the encoding has no such factor.
ALWAYS_INLINE Vec read_factor(const Line* block, const Factor& factor, unsigned index, float absent) {
    Vec value = broadcast(absent);
    if (factor.type == FactorType::none) return value;
    with_factor_type(factor.type, [&](auto bits, auto convert) INLINED {
        const unsigned bit = factor.first_bit + index * bits;
        value = convert(load_words(block[bit / 32]), bit % 32);
    });
    return value;
}

// Calls `use(group, value)` for each of the block's groups.
template <unsigned GroupInputs, class Use>
ALWAYS_INLINE void for_each_group(const Line* block, const Factor& factor, float absent, Use use) {
    constexpr unsigned kGroups = kBlockInputs / GroupInputs;
    if (factor.span == GroupInputs)  // the usual case. The values then start with a word, so all shifts are constants
        return with_factor_type(factor.type, [&](auto bits, auto convert) INLINED {
            constexpr unsigned kPerWord = 32 / decltype(bits)::value;
            const Line* line = block + factor.first_bit / 32;
            for (unsigned g = 0; g < kGroups; g += kPerWord, ++line) {
                const Words words = load_words(*line);
                UNROLLED for (unsigned i = 0; i < kPerWord; ++i) use(g + i, convert(words, i * bits));
            }
        });
    for (unsigned g = 0, index = 0; g < kGroups; ++index) {
        const Vec value = read_factor(block, factor, index, absent);
        for (const unsigned end = g + unsigned(factor.span) / GroupInputs; g < end; ++g) use(g, value);
    }
}

// The values of `nl4` codes plus 128, and twice those of `fp4` codes plus 16, so that all are unsigned bytes.
constexpr uint8_t kNl4Bytes[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Bytes[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// The float counterpart of the integer dots, for FP8 weights. Their activations are not rounded.
struct FloatDots {
    using Input = float;
    static constexpr int kOperands = 4;
    Vec sums;

    static ALWAYS_INLINE Words operand(Words quad, int input) { return as_words(shrunk_e4m3(quad, 8 * input)); }
    ALWAYS_INLINE void start(int32_t) { sums = broadcast(0); }
    ALWAYS_INLINE void add(Words operand, const Input* x) { sums = fma(as_floats(operand), broadcast(*x), sums); }
    ALWAYS_INLINE Vec finish(int32_t) const { return sums; }
};

// How each kind of code is multiplied: a code's value is `(byte - kCentre) * kUnit`, where `quad` gives the bytes.
// If an integer code's zero is not `kIntegerCentre`, an offset makes up the difference.
template <int Bits, int Centre = 1 << (Bits - 1)>
struct IntegerCodes {
    using Dots = std::conditional_t<Bits == 8, WideDots, NarrowDots>;
    static constexpr int kBits = Bits, kCentre = Centre, kIntegerCentre = Centre;
    static constexpr float kUnit = 1;
    static ALWAYS_INLINE Words quad(const Line* lines, int index) { return read_quad(lines, Bits, index); }
};

template <class TheDots, const uint8_t* Table, int Centre, int Divisor>
struct TableCodes {
    using Dots = TheDots;
    static constexpr int kBits = 4, kCentre = Centre, kIntegerCentre = 0;
    static constexpr float kUnit = 1.0f / Divisor;
    static ALWAYS_INLINE Words quad(const Line* lines, int index) {
        return look_up_bytes(Table, read_quad(lines, 4, index));
    }
};

using Nl4Codes = TableCodes<WideDots, kNl4Bytes, 128, 1>;
using Fp4Codes = TableCodes<NarrowDots, kFp4Bytes, 16, 2>;

struct Fp8Codes {
    using Dots = FloatDots;
    static constexpr int kBits = 8, kCentre = 0, kIntegerCentre = 0;
    static constexpr float kUnit = 256;
    static ALWAYS_INLINE Words quad(const Line* lines, int index) { return load_words(lines[index]); }
};

}  // namespace asyncllm::ASYNCLLM_ISA
