// Kernels that treat each row of activations alone. Widths are counted in packs.
#include "common.cuh"

// A negative index `~i` stands for `drawn[i]`.
extern "C" __global__ void gather_rows(const Pack* table, const int* indices, const int* drawn, Pack* out, i64 width) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  int index = indices[blockIdx.x];
  if (index < 0) index = Max()(drawn[~index], 0);
  out[blockIdx.x * width + column()] = table[index * width + column()];
}

constexpr int kNormPacksPerThread = 2;

// One block a row, which stays in registers between the sum and the scaling. `x` may be null.
extern "C" __global__ void __launch_bounds__(1024)
    add_rms_norm(const Pack* x, Pack* residual, const Floats* weight, Pack* out, i64 width, float eps) {
  Floats gains[kNormPacksPerThread] = {};  // no kernel writes weights, so their load need not wait
#pragma unroll
  for (int k = 0; k < kNormPacksPerThread; ++k)
    if (k * blockDim.x + threadIdx.x < width) gains[k] = weight[k * blockDim.x + threadIdx.x];
  wait_for_previous_kernel();
  const i64 row = blockIdx.x * width;
  Pack kept[kNormPacksPerThread] = {}, added[kNormPacksPerThread] = {};
#pragma unroll
  for (int k = 0; k < kNormPacksPerThread; ++k) {
    const int i = k * blockDim.x + threadIdx.x;
    if (i < width) kept[k] = residual[row + i];
    if (i < width && x) added[k] = x[row + i];
  }
  float squares = 0;
#pragma unroll
  for (int k = 0; k < kNormPacksPerThread; ++k) {
    const int i = k * blockDim.x + threadIdx.x;
    if (i >= width) break;
    if (x) {
      Floats sums = widen(kept[k]);
      const Floats update = widen(added[k]);
      for (int j = 0; j < kPack; ++j) sums.at[j] += update.at[j];
      residual[row + i] = kept[k] = narrow(sums);
    }
    for (float value : widen(kept[k]).at) squares += value * value;
  }
  const float scale = rsqrtf(block_reduce(squares, Sum()) / (width * kPack) + eps);
#pragma unroll
  for (int k = 0; k < kNormPacksPerThread; ++k) {
    const int i = k * blockDim.x + threadIdx.x;
    if (i >= width) break;
    Floats values = widen(kept[k]);
    for (int j = 0; j < kPack; ++j) values.at[j] = values.at[j] * scale * gains[k].at[j];
    out[row + i] = narrow(values);
  }
}

extern "C" __global__ void gated_activation(const Pack* gate_up, Pack* out, i64 width) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  const Pack* source = gate_up + blockIdx.x * 2 * width + column();
  const Floats gate = widen(source[0]);
  Floats up = widen(source[width]);
  for (int j = 0; j < kPack; ++j) up.at[j] *= __fdividef(gate.at[j], 1 + __expf(-gate.at[j]));
  out[blockIdx.x * width + column()] = narrow(up);
}
