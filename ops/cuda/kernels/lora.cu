// The LoRA ops of Punica, which multiply each row by the adapter in that row's slot. Every slot has room for
// `max_rank`, but an adapter is stored densely at its own rank: `a` is [rank, inputs] and `b` is [outputs, rank].
#include "common.cuh"

// The rank is 0 for a row without an adapter, and the kernels leave such a row untouched.
__device__ inline int rank_of(int slot, const int* ranks, i64 slot_count) {
  return slot < 0 || slot >= slot_count ? 0 : ranks[slot];
}

// Each warp computes one of a row's `rank` outputs. `width` is in packs.
extern "C" __global__ void lora_shrink(const Pack* x, const Pack* a, const int* slots, const int* ranks, i64 slot_count,
                                       i64 max_rank, float* out, i64 width, float scale) {
  wait_for_previous_kernel();
  const int slot = slots[blockIdx.x], r = column() / kWarp, lane = column() % kWarp;
  if (r >= rank_of(slot, ranks, slot_count)) return;
  float sum = 0;
#pragma unroll 4
  for (int i = lane; i < width; i += kWarp) {
    const Floats values = widen(x[blockIdx.x * width + i]), weights = widen(a[(slot * max_rank + r) * width + i]);
    for (int j = 0; j < kPack; ++j) sum += values.at[j] * weights.at[j];
  }
  sum = warp_reduce(sum, Sum());
  if (lane == 0) out[blockIdx.x * max_rank + r] = scale * sum;
}

extern "C" __global__ void lora_lookup(const int* tokens, const int* sampled, const Element* a, const int* slots,
                                       const int* ranks, i64 slot_count, i64 max_rank, float* out, i64 vocab) {
  wait_for_previous_kernel();
  const int slot = slots[blockIdx.x], token = token_of(tokens, sampled);
  if (column() >= rank_of(slot, ranks, slot_count) || token >= vocab) return;
  out[blockIdx.x * max_rank + column()] = widen(a[(slot * max_rank + column()) * vocab + token]);
}

constexpr int kOutputsPerThread = 4;

// Each thread computes a few outputs, blockDim.x apart. `out` holds float32 if `wide`, and 16-bit values otherwise.
extern "C" __global__ void lora_expand(const Floats* x, const Pack* b, const int* slots, const int* ranks,
                                       i64 slot_count, i64 max_rank, void* out, i64 outputs, i64 offset, i64 out_width,
                                       i64 add, i64 wide) {
  wait_for_previous_kernel();
  const int slot = slots[blockIdx.x], packs = rank_of(slot, ranks, slot_count) / kPack;
  const int first = blockIdx.y * blockDim.x * kOutputsPerThread + threadIdx.x, end = min(outputs, out_width - offset);
  if (packs == 0 || first >= end) return;
  const Pack* weights = b + slot * outputs * (max_rank / kPack);
  float sums[kOutputsPerThread] = {};
  for (int i = 0; i < packs; i += 2) {  // a rank is padded to a multiple of two packs
#pragma unroll
    for (int n = 0; n < 2 * kOutputsPerThread; ++n) {
      const i64 output = min(first + n / 2 * static_cast<int>(blockDim.x), end - 1);
      const Floats left = x[blockIdx.x * (max_rank / kPack) + i + n % 2];
      const Floats right = widen(weights[output * packs + i + n % 2]);
      for (int j = 0; j < kPack; ++j) sums[n / 2] += left.at[j] * right.at[j];
    }
  }
#pragma unroll
  for (int k = 0; k < kOutputsPerThread; ++k) {
    const int output = first + k * blockDim.x;
    if (output >= end) break;
    const i64 place = blockIdx.x * out_width + offset + output;
    if (wide) {
      float& target = static_cast<float*>(out)[place];
      target = add ? target + sums[k] : sums[k];
    } else {
      Element& target = static_cast<Element*>(out)[place];
      target = narrow(add ? widen(target) + sums[k] : sums[k]);
    }
  }
}
