// Kernels that treat each row of activations alone. Widths are counted in packs.
#include "common.cuh"

extern "C" __global__ void gather_rows(const Pack* table, const int* indices, const int* sampled, Pack* out, i64 width,
                                       float scale) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  Floats values = widen(table[token_of(indices, sampled) * width + column()]);
  for (float& value : values.at) value *= scale;
  out[blockIdx.x * width + column()] = narrow(values);
}

// Unlike the other widths, this one counts elements.
extern "C" __global__ void gather_columns(const Element* x, const int* order, Element* out, i64 width) {
  wait_for_previous_kernel();
  if (column() < width) out[blockIdx.x * width + column()] = x[blockIdx.x * width + order[column()]];
}

constexpr int kNormPacksPerThread = 2;

// Adds `x`, if it is not null, to the residual. Then applies LayerNorm, or RMSNorm if `bias` is null.
// Each thread block takes one row, and keeps it in registers between the sums and the scaling.
extern "C" __global__ void __launch_bounds__(1024)
    add_norm(const Pack* x, Pack* residual, const Floats* weight, const Floats* bias, Pack* out, i64 width, float eps) {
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
  float sum = 0;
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
    for (float value : widen(kept[k]).at) sum += value;
  }
  const float mean = bias ? block_reduce(sum, Sum()) / (width * kPack) : 0;
  float squares = 0;
#pragma unroll
  for (int k = 0; k < kNormPacksPerThread; ++k)
    if (k * blockDim.x + threadIdx.x < width)
      for (float value : widen(kept[k]).at) squares += (value - mean) * (value - mean);
  const float scale = rsqrtf(block_reduce(squares, Sum()) / (width * kPack) + eps);
#pragma unroll
  for (int k = 0; k < kNormPacksPerThread; ++k) {
    const int i = k * blockDim.x + threadIdx.x;
    if (i >= width) break;
    Floats values = widen(kept[k]);
    Floats shifts = {};
    if (bias) shifts = bias[i];
    for (int j = 0; j < kPack; ++j) values.at[j] = (values.at[j] - mean) * scale * gains[k].at[j] + shifts.at[j];
    out[row + i] = narrow(values);
  }
}

// RMSNorm of each head. `lanes` neighbouring threads share a head: a power of two, and at least one for each pack.
extern "C" __global__ void head_norm(Pack* qkv, const Floats* weight, i64 width, i64 heads, i64 head_packs, i64 lanes,
                                     float eps) {
  wait_for_previous_kernel();
  const int head = column() / static_cast<int>(lanes), piece = column() % static_cast<int>(lanes);
  const bool real = head < heads && piece < head_packs;
  const i64 place = head * head_packs + piece;
  Floats values = {};
  if (real) values = widen(qkv[blockIdx.x * width + place]);
  float squares = 0;
  for (float value : values.at) squares += value * value;
  for (int distance = lanes / 2; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  if (!real) return;
  const float scale = rsqrtf(squares / (head_packs * kPack) + eps);
  const Floats gains = weight[place];
  for (int j = 0; j < kPack; ++j) values.at[j] *= scale * gains.at[j];
  qkv[blockIdx.x * width + place] = narrow(values);
}

extern "C" __global__ void activate(const Pack* x, Pack* out, i64 width, i64 gated, float linear, float cubic) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  const Pack* source = x + blockIdx.x * (1 + gated) * width + column();
  Floats values = widen(source[0]);
  const Floats up = widen(source[gated * width]);
  for (int j = 0; j < kPack; ++j) {
    const float gate = values.at[j];
    values.at[j] = __fdividef(gate, 1 + __expf(-gate * (gate * cubic * gate + linear))) * (gated ? up.at[j] : 1);
  }
  out[blockIdx.x * width + column()] = narrow(values);
}

// Treats all rows as one flat array, of which each thread takes four logits.
extern "C" __global__ void soft_cap(float* logits, i64 count, float cap) {
  wait_for_previous_kernel();
  const i64 first = 4ll * blockIdx.x * blockDim.x + threadIdx.x;
  float values[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) values[k] = first + k * blockDim.x < count ? logits[first + k * blockDim.x] : 0;
#pragma unroll
  for (int k = 0; k < 4; ++k)
    if (first + k * blockDim.x < count) logits[first + k * blockDim.x] = cap * tanhf(values[k] / cap);
}
