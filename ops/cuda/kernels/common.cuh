// What all the kernels share. A pack is eight 16-bit values, which one instruction loads or stores.
// The order of a reduction depends only on the thread block's size, so its result is the same in any batch.
#pragma once
#include "ptx.cuh"

using i64 = long long;
using u64 = unsigned long long;
using Element = unsigned short;

constexpr int kWarp = 32;
constexpr int kPack = 8;
constexpr int kNone = -1;  // in place of an index

struct alignas(16) Pack {
  unsigned pairs[kPack / 2];
};

struct alignas(16) Floats {
  float at[kPack];
};

__device__ inline Floats widen(Pack pack) {
  Floats wide;
  for (int i = 0; i < kPack; ++i) wide.at[i] = widen(static_cast<Element>(pack.pairs[i / 2] >> i % 2 * 16));
  return wide;
}

__device__ inline Pack narrow(Floats wide) {
  Pack pack;
  for (int i = 0; i < kPack; i += 2)
    pack.pairs[i / 2] = narrow(wide.at[i]) | static_cast<unsigned>(narrow(wide.at[i + 1])) << 16;
  return pack;
}

__device__ inline bool is_aligned(const void* address) { return reinterpret_cast<u64>(address) % sizeof(Pack) == 0; }

// For the rows of a fused product, whose width need not be whole packs.
__device__ inline Pack load_pack(const Element* first) {
  if (is_aligned(first)) return *reinterpret_cast<const Pack*>(first);
  Pack pack;
  for (int i = 0; i < kPack; i += 2) pack.pairs[i / 2] = first[i] | static_cast<unsigned>(first[i + 1]) << 16;
  return pack;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// Above 20 the two are the same float, until `expf` overflows.
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

__device__ inline int divide_up(unsigned count, unsigned size) { return (count + size - 1) / size; }

__device__ inline float minus_infinity() { return __uint_as_float(0xFF800000); }

// A larger value has a larger key, and a NaN the largest. Of equal values, the one with the lower index has the larger.
__device__ inline u64 sort_key(float value, int index) {
  const unsigned bits = __float_as_uint(value + 0.0f);
  const unsigned ordered = value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return static_cast<u64>(ordered) << 32 | ~static_cast<unsigned>(index);
}

__device__ inline int index_of(u64 key) { return ~static_cast<unsigned>(key); }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int distance = kWarp / 2; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Every thread gets the result. Zero must be neutral for `combine`.
template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T by_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier reduction may still be reading `by_warp`
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarp ? by_warp[lane] : T(0), combine);
}

// The token of this block's row. A negative entry `~i` in `tokens` means `sampled[i]`, which the previous step sampled.
__device__ inline int token_of(const int* tokens, const int* sampled) {
  const int token = tokens[blockIdx.x];
  return token < 0 ? Max()(sampled[~token], 0) : token;
}

// This thread's index within its row, in a grid of (rows, thread blocks for each row).
__device__ inline int column() { return blockIdx.y * blockDim.x + threadIdx.x; }
