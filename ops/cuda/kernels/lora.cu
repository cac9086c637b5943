// Punica's two halves of an adapter, with a slot for each row. A row without a valid slot is left untouched.
#include "common.cuh"

// A warp computes one of a row's `rank` values. `width` is in packs.
extern "C" __global__ void lora_shrink(const Pack* x, const Pack* a, const int* slots, float* out, i64 slot_count,
                                       i64 rank, i64 width, float scale) {
  wait_for_previous_kernel();
  const int slot = slots[blockIdx.x], r = column() / kWarp, lane = column() % kWarp;
  if (slot < 0 || slot >= slot_count || r >= rank) return;
  float sum = 0;
#pragma unroll 4
  for (int i = lane; i < width; i += kWarp) {
    const Floats values = widen(x[blockIdx.x * width + i]), weights = widen(a[(slot * rank + r) * width + i]);
    for (int j = 0; j < kPack; ++j) sum += values.at[j] * weights.at[j];
  }
  sum = warp_reduce(sum, Sum());
  if (lane == 0) out[blockIdx.x * rank + r] = scale * sum;
}

// A thread computes one output.
extern "C" __global__ void lora_expand(const float* x, const Element* b, const int* slots, Element* out, i64 slot_count,
                                       i64 rank, i64 outputs, i64 offset, i64 out_width, i64 add) {
  wait_for_previous_kernel();
  const int slot = slots[blockIdx.x];
  if (slot < 0 || slot >= slot_count || column() >= outputs || offset + column() >= out_width) return;
  const float* values = x + blockIdx.x * rank;
  const Element* weights = b + (slot * outputs + column()) * rank;
  float sum = 0;
  if (rank % kPack == 0) {
    for (int i = 0; i < rank / kPack; ++i) {
      const Floats left = reinterpret_cast<const Floats*>(values)[i];
      const Floats right = widen(reinterpret_cast<const Pack*>(weights)[i]);
      for (int j = 0; j < kPack; ++j) sum += left.at[j] * right.at[j];
    }
  } else {
    for (int r = 0; r < rank; ++r) sum += values[r] * widen(weights[r]);
  }
  Element& target = out[blockIdx.x * out_width + offset + column()];
  target = narrow(add ? widen(target) + sum : sum);
}
