// How 8-bit KV is rounded, laid out in a page, and copied. ops/formats/scaled_kv.py defines the format.
//
// A page has the keys' codes, their 16 scales, the values' codes, and their 16 scales. The codes are in the panels that
// kv.h describes. With int8, each four rows of a panel are interleaved into a line of [16 lanes][4 rows], which is what
// a dot product of bytes reads, and a code is stored plus 128.
#pragma once

#include "kv.h"
#include "words.h"

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kLargestTurn = 2 * kLanes, kSquareBytes = kLanes * kLanes;
constexpr int64_t kLargestScaledHead = 2048;  // as in backend.py, which refuses larger ones
constexpr int kCodeCentre = 128;
constexpr float kE4m3Unit = 256;  // what a `ShrunkE4m3` must be multiplied by

inline int64_t turn_size(int64_t head_size) { return std::min(head_size & -head_size, kLargestTurn); }

// The scales that follow the codes of a page's keys, or of its values.
template <class Byte>
ALWAYS_INLINE auto* scales_of(Byte* codes, int64_t half_page) {
    using Float = std::conditional_t<std::is_const_v<Byte>, const float, float>;
    return reinterpret_cast<Float*>(codes + half_page - kLineBytes);
}

// Multiplies each group of a head by the Hadamard matrix, and by `factor`. `to` may be `from`.
NEVER_INLINE inline void turn(const float* from, int64_t size, float factor, float* to) {
    const int64_t group = turn_size(size);
    for (int64_t i = 0; i < size; i += kLanes) {
        Vec v = butterfly<1>(load(from + i, size - i) * broadcast(factor));
        if (group > 2) v = butterfly<2>(v);
        if (group > 4) v = butterfly<4>(v);
        if (group > 8) v = butterfly<8>(v);
        if (group > kLanes && i & kLanes) {
            const Vec before = load(to + i - kLanes);
            store(to + i - kLanes, before + v);
            v = before - v;
        }
        store(to + i, size - i, v);
    }
}

// The nearest E4M3 codes to values of at most 448.
ALWAYS_INLINE Words nearest_e4m3(Vec v) {
    const Words bits = as_words(v), power = max(bits & 0x7F800000, as_words(broadcast(0x1p-6f)));
    // This float's last place is the step between the codes around the value, so adding it counts those steps.
    const Words rounder = power + same_words(20 << 23);
    const Words steps = as_words(as_floats(bits & 0x7FFFFFFF) + as_floats(rounder)) - rounder;
    return ((power - as_words(broadcast(0x1p-6f))) >> 20) + steps + (bits >> 31 << 7);
}

// Turns and rounds a head, and returns its scale. It writes whole vectors of `codes`, which are signed with int8.
NEVER_INLINE inline float encode_head(const float* head, int64_t size, KvFormat format, uint32_t* codes) {
    alignas(64) float turned[kLargestScaledHead];
    store(turned + (size - 1) / kLanes * kLanes, broadcast(0));
    turn(head, size, 1, turned);
    Words largest = same_words(0);
    for (int64_t i = 0; i < size; i += kLanes) largest = max(largest, as_words(load(turned + i)) & 0x7FFFFFFF);
    const float scale = largest_as_float(largest) / (format == KvFormat::int8 ? 127 : 448);
    if (!std::isnormal(scale)) {
        std::fill_n(codes, round_up(size, kLanes), 0);
        return std::isfinite(scale) ? scale : std::numeric_limits<float>::quiet_NaN();
    }
    const Vec rounder = broadcast(0x1.8p23f);
    for (int64_t i = 0; i < size; i += kLanes) {
        const Vec steps = load(turned + i) / broadcast(scale);
        store(codes + i,
              format == KvFormat::int8 ? as_words(steps + rounder) - as_words(rounder) : nearest_e4m3(steps));
    }
    return scale;
}

// Other threads may be writing the page's other positions, so this touches none of their bytes.
NEVER_INLINE inline void write_scaled(const float* key, const float* value, const float* rope, int64_t half,
                                      const Cache& cache, uint8_t* keys, int64_t lane) {
    const int64_t size = cache.head_size, values_start = half_page(cache);
    const bool is_int8 = cache.format == KvFormat::int8;
    alignas(64) float rotated[kLargestScaledHead];
    alignas(64) uint32_t codes[kLargestScaledHead];
    uint8_t bytes[kLanes], *values = keys + values_start;
    const auto narrow_codes = [&](int64_t i) {
        store_low_bits(bytes, load_words(codes + i) + same_words(is_int8 ? kCodeCentre : 0));
    };

    std::memcpy(rotated, key, size * sizeof(float));
    rotate_heads(rotated, rotated + size, size, rope, half);
    scales_of(keys, values_start)[lane] = encode_head(rotated, size, cache.format, codes);
    for (int64_t i = 0; i < size; i += kLanes) {
        narrow_codes(i);
        if (is_int8)
            for (int j = 0; j < kLanes; j += 4) std::memcpy(keys + (i + j) * kLanes + 4 * lane, bytes + j, 4);
        else
            for (int j = 0; j < kLanes; ++j) keys[(i + j) * kLanes + lane] = bytes[j];
    }

    scales_of(values, values_start)[lane] = encode_head(value, size, cache.format, codes);
    for (int64_t i = 0; i < size; i += kLanes) {
        narrow_codes(i);
        if (is_int8)
            for (int j = 0; j < kLanes; ++j) values[(i + (lane & ~3)) * kLanes + 4 * j + (lane & 3)] = bytes[j];
        else
            std::memcpy(values + (i + lane) * kLanes, bytes, kLanes);
    }
}

// Within a square of bytes, turns each [4 rows][16 lanes] of T into [16 lanes][4 rows], or back.
template <class T, bool Back>
ALWAYS_INLINE void interleave(uint8_t* square) {
    for (uint8_t* part = square; part != square + kSquareBytes; part += 4 * kLanes * sizeof(T)) {
        T from[4 * kLanes], to[4 * kLanes];
        std::memcpy(from, part, sizeof from);
        _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane)
            for (int row = 0; row < 4; ++row) {
                const int apart = row * kLanes + lane, together = 4 * lane + row;
                to[Back ? apart : together] = from[Back ? together : apart];
            }
        std::memcpy(part, to, sizeof to);
    }
}

// Rearranges a square of a page's codes into a chunk's [16 positions][16 elements], or back. Interleaving bytes and
// then words transposes a square, as keys need. int8 keys have the first of those steps done already, and int8 values
// need it undone.
template <bool ToChunk>
ALWAYS_INLINE void rearrange(uint8_t* square, bool is_int8, bool is_keys) {
    if (is_int8)
        for (int i = 0; i < kSquareBytes; ++i) square[i] ^= kCodeCentre;
    if (is_int8 && !is_keys) interleave<uint8_t, ToChunk>(square);
    if (!is_int8 && is_keys && ToChunk) interleave<uint8_t, false>(square);
    if (is_keys) interleave<uint32_t, !ToChunk>(square);
    if (!is_int8 && is_keys && !ToChunk) interleave<uint8_t, true>(square);
}

// Copies a page's keys or its values to or from 16 rows of a chunk.
template <bool ToChunk>
NEVER_INLINE void copy_half_page(const CopyKv& op, uint8_t* codes, bool is_keys, int64_t head, char* rows) {
    const int64_t size = op.cache.head_size, heads = op.cache.heads, stride = op.row_bytes;
    const auto copy = [](void* paged, void* flat, int64_t bytes) INLINED {
        std::memcpy(ToChunk ? flat : paged, ToChunk ? paged : flat, bytes);
    };
    for (int64_t i = 0; i < size; i += kLanes) {
        alignas(64) uint8_t square[kSquareBytes];
        char* flat = rows + head * size + i;
        if (ToChunk) {
            std::memcpy(square, codes + i * kLanes, kSquareBytes);
            rearrange<true>(square, op.cache.format == KvFormat::int8, is_keys);
        }
        if (size - i >= kLanes) {
            for (int lane = 0; lane < kLanes; ++lane) copy(square + lane * kLanes, flat + lane * stride, kLanes);
        } else {
            if (!ToChunk) std::memset(square, 0, kSquareBytes);
            for (int lane = 0; lane < kLanes; ++lane) copy(square + lane * kLanes, flat + lane * stride, size - i);
        }
        if (!ToChunk) {
            rearrange<false>(square, op.cache.format == KvFormat::int8, is_keys);
            std::memcpy(codes + i * kLanes, square, kSquareBytes);
        }
    }
    float* scales = scales_of(codes, half_page(op.cache));
    for (int lane = 0; lane < kLanes; ++lane)
        copy(scales + lane, rows + lane * stride + heads * size + head * sizeof(float), sizeof(float));
    const int64_t used = heads * (size + sizeof(float));
    if (ToChunk && head == 0 && used < stride)
        for (int lane = 0; lane < kLanes; ++lane) std::memset(rows + lane * stride + used, 0, stride - used);
}

inline void copy_scaled_kv(const CopyKv& op, const Step& step) {
    const auto copy = op.to_chunk ? copy_half_page<true> : copy_half_page<false>;
    for_copied_pages<uint8_t>(op, step, [&](uint8_t* page, int64_t head, char* keys, char* values) {
        copy(op, page, true, head, keys);
        copy(op, page + half_page(op.cache), false, head, values);
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
