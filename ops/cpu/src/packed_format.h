// Reads codes and factors out of quantized weights. ops/formats/packed.py describes the layout, and encoding.py there
// what the numbers mean.
#pragma once

#include ASYNCLLM_DOTS_HEADER
#include "abi.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kBlockInputs = 256, kPackedInputs = 32, kPackedQuads = kPackedInputs / 4;
constexpr uint32_t kEachByte = 0x01010101;

// One word of a row, for each of a panel's rows.
using Line = uint32_t[kLanes];

struct PackedMatrix {
    const Matrix& matrix;
    const int64_t blocks = ceil_div(matrix.inputs, kBlockInputs);
    const int64_t block_lines = matrix.encoding.factor_words + kBlockInputs / kPackedInputs * matrix.encoding.code_bits;
    const int64_t panel_lines =
        blocks * matrix.encoding.factor_words + ceil_div(matrix.inputs, kPackedInputs) * matrix.encoding.code_bits;

    Line* block(int64_t panel, int64_t index) const {
        return static_cast<Line*>(matrix.panels) + panel * panel_lines + index * block_lines;
    }

    // The last block may have fewer.
    int64_t inputs_of(int64_t index) const { return std::min(kBlockInputs, matrix.inputs - index * kBlockInputs); }
};

// The input that a column of the packed weights belongs to.
inline int64_t input_of(const Matrix& matrix, int64_t column) {
    return matrix.input_order ? matrix.input_order[column] : column;
}

// The codes of four inputs, a byte each, from the lines that hold 32.
ALWAYS_INLINE Words read_quad(const Line* lines, int bits, int quad) {
    const int low_bits = bits == 8 ? 8 : bits >= 4 ? 4 : 2, high_bits = bits - low_bits;
    const Words low = (load_words(lines[quad % low_bits]) >> quad / low_bits * low_bits) & ((1 << low_bits) - 1) * kEachByte;
    if (!high_bits) return low;
    const Words plane = load_words(lines[low_bits + quad % high_bits]);
    const int rise = low_bits - quad / high_bits * high_bits;
    return low ^ ((rise > 0 ? plane << rise : plane >> -rise) & (((1 << high_bits) - 1) << low_bits) * kEachByte);
}

// An E4M3 float, divided by 256. Its bits are moved into a float16, whose exponent has a bias that is 8 larger.
ALWAYS_INLINE Vec shrunk_e4m3(Words words, int first_bit) {
    return low_halves_to_float((signed_field(words, first_bit, 8) << 7) & 0xBFFF);
}

// Calls `use(read)`, where `read(index)` gives the factor's value of that index in this block. So the choice of type
// is made once, outside the caller's loop.
template <class Use>
ALWAYS_INLINE void with_factor(const Line* block, const Factor& factor, Use use) {
    const auto of_width = [&](unsigned bits, auto convert) __attribute__((always_inline)) {
        use([=, first = unsigned(factor.first_bit)](unsigned index) __attribute__((always_inline)) {
            const unsigned bit = first + index * bits;
            return convert(load_words(block[bit / 32]), int(bit % 32));
        });
    };
    switch (factor.type) {
        case FactorType::none: return use([](unsigned) { return broadcast(1); });
        case FactorType::float32: return of_width(32, [](Words w, int) { return as_floats(w); });
        case FactorType::bfloat16: return of_width(16, [](Words w, int at) { return as_floats(w >> at << 16); });
        case FactorType::float16: return of_width(16, [](Words w, int at) { return low_halves_to_float(w >> at); });
        case FactorType::e4m3: return of_width(8, [](Words w, int at) { return shrunk_e4m3(w, at) * broadcast(256); });
        case FactorType::e8m0:
            return of_width(8, [](Words w, int at) { return max(as_floats((w >> at & 255) << 23), broadcast(0x1p-127f)); });
        case FactorType::int8: return of_width(8, [](Words w, int at) { return signed_to_float(signed_field(w, at, 8)); });
        case FactorType::uint8: return of_width(8, [](Words w, int at) { return signed_to_float(w >> at & 255); });
        case FactorType::uint4: return of_width(4, [](Words w, int at) { return signed_to_float(w >> at & 15); });
    }
}

// The factor's value for that input of the block, or 1 if the encoding has no such factor.
NEVER_INLINE inline void read_factor(const Line* block, const Factor& factor, int64_t input, float* lanes) {
    with_factor(block, factor, [&](auto read) { store(lanes, read(input / factor.span)); });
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
    ALWAYS_INLINE void start(const GroupTerms&) { sums = broadcast(0); }
    ALWAYS_INLINE void add(Words operand, const Input* x) { sums = fma(as_floats(operand), broadcast(*x), sums); }
    ALWAYS_INLINE Vec finish(const GroupTerms&) const { return sums; }
};

// How each kind of code is multiplied: a code's value is `(byte - kCentre) * kUnit`, where `quad` gives the bytes.
// An integer code is centred too, and its product is corrected afterwards if its zero lies elsewhere.
template <int Bits>
struct IntegerCodes {
    using Dots = std::conditional_t<Bits == 8, WideDots, NarrowDots>;
    static constexpr int kBits = Bits, kCentre = 1 << (Bits - 1);
    static constexpr float kUnit = 1;
    static ALWAYS_INLINE Words quad(const Line* lines, int index) { return read_quad(lines, Bits, index); }
};

template <class TheDots, const uint8_t* Table, int Centre, int Divisor>
struct TableCodes {
    using Dots = TheDots;
    static constexpr int kBits = 4, kCentre = Centre;
    static constexpr float kUnit = 1.0f / Divisor;
    static ALWAYS_INLINE Words quad(const Line* lines, int index) {
        return look_up_bytes(Table, read_quad(lines, 4, index));
    }
};

using Nl4Codes = TableCodes<WideDots, kNl4Bytes, 128, 1>;
using Fp4Codes = TableCodes<NarrowDots, kFp4Bytes, 16, 2>;

struct Fp8Codes {
    using Dots = FloatDots;
    static constexpr int kBits = 8, kCentre = 0;
    static constexpr float kUnit = 256;
    static ALWAYS_INLINE Words quad(const Line* lines, int index) { return load_words(lines[index]); }
};

}  // namespace asyncllm::ASYNCLLM_ISA
