// Kernels that move keys and values. The cache is [2, layers, slots, width]; sizes and strides are in packs.
#include "common.cuh"

// Applies RoPE to the queries in place, and writes the rotated keys and the values to one layer's cache.
// With no KV heads, it only rotates.
// A head has `2 * half` packs, of which the first `2 * apart` are rotated. Each thread takes two packs: in the rotated
// part the two that RoPE mixes, which are `apart` packs apart, and in the rest of the head two neighbours.
extern "C" __global__ void rope_write_kv(Pack* qkv, const Floats* rope, const int* positions, const int* slots,
                                         Pack* keys, Pack* values, i64 heads, i64 kv_heads, i64 half, i64 apart,
                                         i64 slot_stride) {
  wait_for_previous_kernel();
  const int head = column() / static_cast<int>(half), pair = column() % static_cast<int>(half);
  const i64 all_heads = heads + 2 * kv_heads;
  if (head >= all_heads || (head < heads && pair >= apart)) return;
  const int piece = pair < apart ? pair : 2 * pair, partner = pair < apart ? apart : 1;
  const i64 slot = slots[blockIdx.x], position = positions[blockIdx.x];
  Pack* target = qkv + (blockIdx.x * all_heads + head) * 2 * half + piece;
  Pack low = target[0], high = target[partner];

  const bool is_value = head >= heads + kv_heads;
  if (!is_value && pair < apart) {
    const Floats cos = rope[position * 2 * apart + piece], sin = rope[position * 2 * apart + apart + piece];
    const Floats a = widen(low), b = widen(high);
    Floats new_a, new_b;
    for (int j = 0; j < kPack; ++j) {
      new_a.at[j] = a.at[j] * cos.at[j] - b.at[j] * sin.at[j];
      new_b.at[j] = b.at[j] * cos.at[j] + a.at[j] * sin.at[j];
    }
    low = narrow(new_a);
    high = narrow(new_b);
  }
  if (head >= heads) {
    if (slot < 0) return;
    const i64 kv_head = head - heads - (is_value ? kv_heads : 0);
    target = (is_value ? values : keys) + slot * slot_stride + kv_head * 2 * half + piece;
  }
  target[0] = low;
  target[partner] = high;
}

struct Blocks {
  i64 plane_stride;  // a plane is one layer's keys or values
  i64 slot_stride;
  int block_size, width;
};

// The grid is (blocks of the chunk, planes).
template <bool kToChunk>
__device__ void copy_blocks(Pack* __restrict__ cache, Pack* __restrict__ chunk, const int* blocks, Blocks sizes) {
  wait_for_previous_kernel();
  const int block = blocks[blockIdx.x], block_packs = sizes.block_size * sizes.width;
  if (block < 0) return;
  cache += blockIdx.y * sizes.plane_stride + block * sizes.slot_stride * sizes.block_size;
  chunk += (static_cast<i64>(blockIdx.y) * gridDim.x + blockIdx.x) * block_packs;
#pragma unroll 4
  for (int i = threadIdx.x; i < block_packs; i += blockDim.x) {
    Pack& paged = cache[i / sizes.width * sizes.slot_stride + i % sizes.width];
    if (kToChunk) chunk[i] = paged;
    else paged = chunk[i];
  }
}

extern "C" __global__ void gather_kv(Pack* cache, Pack* chunk, const int* blocks, i64 plane_stride, i64 slot_stride,
                                     i64 block_size, i64 width) {
  copy_blocks<true>(cache, chunk, blocks, {plane_stride, slot_stride, int(block_size), int(width)});
}

extern "C" __global__ void scatter_kv(Pack* cache, Pack* chunk, const int* blocks, i64 plane_stride, i64 slot_stride,
                                      i64 block_size, i64 width) {
  copy_blocks<false>(cache, chunk, blocks, {plane_stride, slot_stride, int(block_size), int(width)});
}
