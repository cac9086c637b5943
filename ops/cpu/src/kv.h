// The KV cache's layout, and everything that writes or copies it. scaled_kv.h has what differs with 8 bits.
//
// The layout is [block][layer][head][page], so the memory of a block that is never used never becomes resident.
// A page holds 16 positions of one head, in the order that `multiply_add` reads: keys as [head size][16 positions],
// then values as [head size / 16][16 positions][16]. The head size is padded to a multiple of 16.
#pragma once

#include "parallel.h"

namespace asyncllm::ASYNCLLM_ISA {

// The number of elements in a page's keys, which is also the offset of its values. 8-bit keys end with their scales.
inline int64_t half_page(const Cache& cache) {
    return (round_up(cache.head_size, kLanes) + (cache.format == KvFormat::plain ? 0 : sizeof(float))) * kLanes;
}

// The page that holds position `offset` of a block.
template <class T>
T* find_page(const Cache& cache, int64_t block, int64_t layer, int64_t head, int64_t offset) {
    const int64_t page = (layer * cache.heads + head) * (cache.block_size / kLanes) + offset / kLanes;
    return static_cast<T*>(cache.data) + block * cache.block_stride + page * 2 * half_page(cache);
}

// Up to 16 elements from each half of a rotated head.
struct Rotated {
    Vec low, high;
};

ALWAYS_INLINE Rotated rotate_pairs(const float* head, const float* rope, int64_t half, int64_t i) {
    const Vec cos = load(rope + i, half - i), sin = load(rope + half + i, half - i);
    const Vec low = load(head + i, half - i), high = load(head + half + i, half - i);
    return {low * cos - high * sin, high * cos + low * sin};
}

inline void rotate_heads(float* head, const float* end, int64_t head_size, const float* rope, int64_t half) {
    for (; head != end; head += head_size) {
        for (int64_t i = 0; i < half; i += kLanes) {
            const Rotated rotated = rotate_pairs(head, rope, half, i);
            store(head + i, half - i, rotated.low);
            store(head + half + i, half - i, rotated.high);
        }
    }
}

template <class>
void rotate(const Rotate& op, const Step& step) {
    for_rows(step, op.width, [&](int64_t row) {
        float* x = op.x + row * op.width;
        rotate_heads(x, x + op.width, op.head_size, op.rope + op.positions[row] * op.rotated, op.rotated / 2);
    });
}

template <class T>
void write_plain(const float* key, const float* value, const float* rope, int64_t half, const Cache& cache, T* page,
                 int64_t lane) {
    const int64_t size = cache.head_size;
    for (int64_t i = 0; i < half; i += kLanes) {
        const Rotated rotated = rotate_pairs(key, rope, half, i);
        T low[kLanes], high[kLanes];
        store(low, rotated.low);
        store(high, rotated.high);
        for (int64_t j = 0; j < std::min(kLanes, half - i); ++j) {
            page[(i + j) * kLanes + lane] = low[j];
            page[(half + i + j) * kLanes + lane] = high[j];
        }
    }
    for (int64_t i = 2 * half; i < size; ++i) narrow(key[i], page[i * kLanes + lane]);
    T* values = page + half_page(cache);
    for (int64_t i = 0; i < size; i += kLanes) store(values + (i + lane) * kLanes, load(value + i, size - i));
}

template <class T, auto Write>
void rope_write_heads(const RopeWriteKv& op, const Step& step) {
    const Cache& cache = op.cache;
    const int64_t size = cache.head_size, half = op.rotated / 2, kv_width = cache.heads * size;
    for_rows(step, op.width, [&](int64_t row) {
        const float* rope = op.rope + op.positions[row] * op.rotated;
        float *queries = op.qkv + row * op.width, *keys = queries + op.width - 2 * kv_width;
        rotate_heads(queries, keys, size, rope, half);
        const int64_t slot = op.slots[row];
        if (slot < 0) return;
        for (int64_t head = 0; head < cache.heads; ++head) {
            T* page = find_page<T>(cache, slot / cache.block_size, op.layer, head, slot % cache.block_size);
            Write(keys + head * size, keys + kv_width + head * size, rope, half, cache, page, slot % kLanes);
        }
    });
}

// Copies one page to or from 16 rows of a chunk's keys and values, which are `stride` bytes apart.
template <int Size, bool ToChunk>
void copy_page(const Cache& cache, char* page, char* keys, char* values, int64_t stride) {
    constexpr int64_t kRowBytes = kLanes * Size;
    const int64_t size = cache.head_size, values_start = half_page(cache) * Size;
    for (int64_t i = 0; i < size; i += kLanes) {
        const int64_t count = std::min(kLanes, size - i);
        char* square = page + i * kRowBytes;
        if (ToChunk)
            transpose<Size>(square, kRowBytes, keys + i * Size, stride, count, kLanes);
        else
            transpose<Size>(keys + i * Size, stride, square, kRowBytes, kLanes, count);
        for (int64_t lane = 0; lane < kLanes; ++lane) {
            char *paged = square + values_start + lane * kRowBytes, *flat = values + lane * stride + i * Size;
            char *to = ToChunk ? flat : paged, *from = ToChunk ? paged : flat;
            count == kLanes ? std::memcpy(to, from, kRowBytes) : std::memcpy(to, from, count * Size);
        }
    }
}

// Calls `copy(page, head, keys, values)` for each of the op's pages. `keys` and `values` are its rows in the chunk.
template <class T, class Copy>
void for_copied_pages(const CopyKv& op, const Step& step, Copy copy) {
    const Cache& cache = op.cache;
    const int64_t tokens = step.rows * cache.block_size, values_start = cache.layers * tokens * op.row_bytes;
    for (int64_t layer = 0; layer < cache.layers; ++layer) {
        for (int64_t token = 0; token < tokens; token += kLanes) {
            const int64_t block = op.blocks[token / cache.block_size];
            if (block < 0) continue;
            char* keys = op.chunk + (layer * tokens + token) * op.row_bytes;
            for (int64_t head = 0; head < cache.heads; ++head)
                copy(find_page<T>(cache, block, layer, head, token % cache.block_size), head, keys,
                     keys + values_start);
        }
    }
}

template <class T>
void copy_plain_kv(const CopyKv& op, const Step& step) {
    const auto copy = op.to_chunk ? copy_page<sizeof(T), true> : copy_page<sizeof(T), false>;
    for_copied_pages<T>(op, step, [&](T* page, int64_t head, char* keys, char* values) {
        const int64_t start = head * op.cache.head_size * sizeof(T);
        copy(op.cache, reinterpret_cast<char*>(page), keys + start, values + start, op.row_bytes);
    });
}

}  // namespace asyncllm::ASYNCLLM_ISA
