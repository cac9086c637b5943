// Looks up rows of a quantized table.
#include "packed.cuh"

// A row has four threads for each group. Column i of the table goes to `order[i]`, if there is an order.
extern "C" __global__ void unpack_rows(const unsigned* table, const int* order, const int* tokens, const int* sampled,
                                       Element* out, i64 width, float scale) {
  wait_for_previous_kernel();
  const int group = column() / 4, in_block = group % kGroupsPerBlock;
  if (group * kGroup >= width) return;
  PackedGroup packed;
  packed.load(find_block(find_row(table, token_of(tokens, sampled), width), group / kGroupsPerBlock), in_block);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = group * kGroup + half * kHalf + quad_of_thread() * kQuad;
    if (first >= width) return;
    const Unpacked quad = packed.unpack(in_block, half, 0);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float value = widen(static_cast<Element>(quad.values.pairs[i / 2] >> i % 2 * 16));
      const float weight = __fmul_rn(value - quad.zero, quad.scale) - quad.minimum;
      out[blockIdx.x * width + (order ? order[first + i] : first + i)] = narrow(weight * scale);
    }
  }
}
