// Fills a matrix of quantized weights from a file's blocks, and looks its rows up.
#pragma once

#include "matrix.h"
#include "packed_format.h"

namespace asyncllm::ASYNCLLM_ISA {

// Transposes the same block of 16 rows, so that each move of bits serves all of them. ops/formats/repack.py plans the
// moves.
template <class>
void repack(const Repack& op, const Step& step) {
    constexpr int64_t kMostBytes = 512;  // `MOST_BLOCK_BYTES` in repack.py
    const PackedMatrix packed{op.matrix};
    for_new_panels(op.first_row, step, [&](Range rows) {
        const int64_t panel = rows.first / kLanes, first_lane = rows.first % kLanes;
        const char* source = op.source + (rows.first - op.first_row) * op.row_bytes;
        alignas(64) char stored[kLanes][kMostBytes] = {};
        alignas(64) Line sources[kMostBytes / 4];
        for (int64_t index = 0; index < packed.blocks; ++index, source += op.block_bytes) {
            const int64_t bytes = std::min(op.block_bytes, op.row_bytes - index * op.block_bytes);
            if (bytes < op.block_bytes) std::memset(stored, 0, sizeof stored);
            for (int64_t r = 0; r < rows.size(); ++r)
                std::memcpy(stored[first_lane + r], source + r * op.row_bytes, bytes);
            for (int64_t byte = 0; byte < op.block_bytes; byte += kLineBytes)
                transpose<4>(stored[0] + byte, kMostBytes, reinterpret_cast<char*>(sources[byte / 4]), sizeof(Line));

            Line* block = packed.block(panel, index);
            const int64_t lines = std::min(packed.block_lines, packed.panel_lines - index * packed.block_lines);
            const int32_t *move = op.moves, *end = op.moves + 4 * op.move_count;
            for (int64_t line = 0; line < lines; ++line) {
                Words words = same_words(op.inverted[line]);
                for (; move != end && move[0] == line; move += 4) {
                    const Words from = load_words(sources[move[1]]);
                    words = words ^ ((from << std::max(move[2], 0) >> std::max(-move[2], 0)) & move[3]);
                }
                Line lanes;
                store(rows.size() == kLanes ? block[line] : lanes, words);
                if (rows.size() < kLanes) std::copy_n(lanes + first_lane, rows.size(), block[line] + first_lane);
            }
        }
    });
}

inline float code_value(Codes codes, uint32_t code) {
    switch (codes) {
        case Codes::nl4: return kNl4Bytes[code] - Nl4Codes::kCentre;
        case Codes::fp4: return (kFp4Bytes[code] - Fp4Codes::kCentre) * Fp4Codes::kUnit;
        case Codes::fp8: return first_lane(shrunk_e4m3(same_words(code), 0)) * Fp8Codes::kUnit;
        case Codes::integer: break;
    }
    return code;
}

inline void embed_packed(const Embed& op, const Step& step) {
    const Encoding& encoding = op.table.encoding;
    const PackedMatrix packed{op.table};
    look_up(op, step, [&](int64_t token, float* out) {
        for (int64_t first = 0; first < op.table.inputs; first += 16) {  // no factor has a shorter span
            const Line* block = packed.block(token / kLanes, first / kBlockInputs);
            const auto term = [&](const Factor& factor, float absent) NEVER_INLINE {
                float lanes[kLanes];
                store(lanes, read_factor(block, factor, first % kBlockInputs / factor.span, absent));
                return lanes[token % kLanes];
            };
            const float scale = term(encoding.block_scale, 1) * term(encoding.scale, 1);
            const float minimum = term(encoding.block_minimum, 1) * term(encoding.minimum, 0);
            const float zero = term(encoding.zero_point, encoding.zero);
            const Line* pack = block + encoding.factor_words + first % kBlockInputs / kPackInputs * encoding.code_bits;
            Line quads;
            for (int64_t column = first; column < std::min(first + 16, op.table.inputs); ++column) {
                if (column % 4 == 0) store(quads, read_quad(pack, encoding.code_bits, column % kPackInputs / 4));
                const float value = code_value(encoding.codes, quads[token % kLanes] >> column % 4 * 8 & 255);
                out[input_of(op.table, column)] = (value - zero) * scale - minimum;
            }
        }
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
