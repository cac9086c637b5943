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

// Unlike the other widths, these count elements. For the product with a stack, `repeats` rows of `out` read each row of
// `x`, and `columns` has a list for each of the `matrices`. A row takes the list that it chose, or else each in turn.
extern "C" __global__ void gather_columns(const Element* x, const int* columns, Element* out, i64 width, i64 count,
                                          i64 out_width, const int* choices, i64 matrices, i64 repeats) {
  wait_for_previous_kernel();
  if (column() >= count) return;
  const int list = choices ? choices[blockIdx.x] : blockIdx.x % static_cast<unsigned>(matrices);
  const Element* row = x + blockIdx.x / static_cast<unsigned>(repeats) * width;
  out[blockIdx.x * out_width + column()] = row[columns[list * count + column()]];
}

extern "C" __global__ void add_scale(const Pack* x, Pack* out, i64 width, float scale) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  const i64 place = blockIdx.x * width + column();
  Floats values = widen(out[place]), added = {};
  if (x) added = widen(x[place]);
  for (int j = 0; j < kPack; ++j) values.at[j] = (values.at[j] + added.at[j]) * scale;
  out[place] = narrow(values);
}

extern "C" __global__ void scale_by_position(Pack* x, const float* scales, const int* positions, i64 width, i64 count) {
  wait_for_previous_kernel();
  if (column() >= count) return;
  Floats values = widen(x[blockIdx.x * width + column()]);
  for (float& value : values.at) value *= scales[positions[blockIdx.x]];
  x[blockIdx.x * width + column()] = narrow(values);
}

enum GateFunction { kSoftplus, kSigmoid, kSilu };  // GATE_FUNCTIONS in backend.py

__device__ inline float gate_factor(i64 function, float gate) {
  return function == kSoftplus ? softplus(gate) : sigmoid(gate) * (function == kSilu ? gate : 1);
}

// Each gate serves `run` elements, which is 1 or whole packs. `gates_width` counts elements.
extern "C" __global__ void gate(Pack* x, const Element* gates, i64 width, i64 gates_width, i64 run, i64 function) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  const Element* own = gates + blockIdx.x * gates_width + column() * kPack / static_cast<int>(run);
  Floats values = widen(x[blockIdx.x * width + column()]);
  if (run == 1) {
    const Floats each = widen(load_pack(own));
    for (int j = 0; j < kPack; ++j) values.at[j] *= gate_factor(function, each.at[j]);
  } else {
    const float factor = gate_factor(function, widen(*own));
    for (float& value : values.at) value *= factor;
  }
  x[blockIdx.x * width + column()] = narrow(values);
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

// The same for heads that are too long for one warp. The grid is (rows, heads).
extern "C" __global__ void long_head_norm(Pack* qkv, const Floats* weight, i64 width, i64 head_packs, float eps) {
  wait_for_previous_kernel();
  Pack* head = qkv + blockIdx.x * width + blockIdx.y * head_packs;
  float squares = 0;
  for (int i = threadIdx.x; i < head_packs; i += blockDim.x)
    for (float value : widen(head[i]).at) squares += value * value;
  const float scale = rsqrtf(block_reduce(squares, Sum()) / (head_packs * kPack) + eps);
  for (int i = threadIdx.x; i < head_packs; i += blockDim.x) {
    Floats values = widen(head[i]);
    const Floats gains = weight[blockIdx.y * head_packs + i];
    for (int j = 0; j < kPack; ++j) values.at[j] *= scale * gains.at[j];
    head[i] = narrow(values);
  }
}

// Unlike `fminf`, it keeps a NaN.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }

extern "C" __global__ void activate(const Pack* x, Pack* out, i64 width, i64 gated, float linear, float cubic,
                                    float limit, float up_offset, float is_erf) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  const Pack* source = x + blockIdx.x * (1 + gated) * width + column();
  Floats values = widen(source[0]);
  const Floats ups = widen(source[gated * width]);
  for (int j = 0; j < kPack; ++j) {
    const float gate = at_most(values.at[j], limit), up = up_offset - at_most(-at_most(ups.at[j], limit), limit);
    const float activated = is_erf != 0 ? gate * 0.5f * erfcf(gate * -0.70710678f)
                                        : __fdividef(gate, 1 + __expf(-gate * (gate * cubic * gate + linear)));
    values.at[j] = activated * (gated ? up : 1);
  }
  out[blockIdx.x * width + column()] = narrow(values);
}

// Treats all rows as one flat array, of which each thread takes four logits.
template <class Change>
__device__ void change_logits(float* logits, i64 count, Change change) {
  wait_for_previous_kernel();
  const i64 first = 4ll * blockIdx.x * blockDim.x + threadIdx.x;
  float values[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) values[k] = first + k * blockDim.x < count ? logits[first + k * blockDim.x] : 0;
#pragma unroll
  for (int k = 0; k < 4; ++k)
    if (first + k * blockDim.x < count) logits[first + k * blockDim.x] = change(values[k]);
}

extern "C" __global__ void soft_cap(float* logits, i64 count, float cap) {
  change_logits(logits, count, [=](float logit) { return cap * tanhf(logit / cap); });
}

extern "C" __global__ void scale_logits(float* logits, i64 count, float scale) {
  change_logits(logits, count, [=](float logit) { return logit * scale; });
}
