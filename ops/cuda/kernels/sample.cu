// Sampling, one block a row and without a sort. `ReferenceOps.draw` defines the result.
#include "common.cuh"

struct DrawSettings {
  u64 seed;
  int position, top_k;
  float temperature, top_p, min_p;
  int unused;
};

constexpr float kWeightOne = 2147483648.0f;
constexpr int kNoToken = -1;

// Visits this thread's share of a row, with a batch of loads in flight. Rows need not be 16-byte aligned.
template <class Visit>
__device__ void for_each(const float* row, int vocab, Visit visit) {
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < vocab; first += kBatch * blockDim.x) {
    float values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int i = first + k * blockDim.x;
      values[k] = i < vocab ? row[i] : 0;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int i = first + k * blockDim.x;
      if (i < vocab) visit(i, values[k]);
    }
  }
}

// The first of the largest logits, or kNoToken if that is not finite. A NaN counts as the largest.
__device__ int best_token(const float* row, int vocab) {
  u64 best = 0;
  for_each(row, vocab, [&](int i, float logit) {
    const unsigned bits = __float_as_uint(logit + 0.0f);
    const unsigned ordered = logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    best = Max()(best, static_cast<u64>(ordered) << 32 | ~static_cast<unsigned>(i));
  });
  best = block_reduce(best, Max());
  const unsigned ordered = best >> 32;
  return ordered > 0x007FFFFFu && ordered < 0xFF800000u ? static_cast<int>(~static_cast<unsigned>(best)) : kNoToken;
}

// Weights are whole numbers, kept as floats in the logits' place.
__device__ u64 mass_from(const float* weights, int vocab, float floor) {
  u64 mass = 0;
  for_each(weights, vocab, [&](int, float weight) { mass += weight >= floor ? static_cast<unsigned>(weight) : 0; });
  return block_reduce(mass, Sum());
}

// The highest floor, from `floor` up, that still leaves `needed` tokens, or that much mass. Non-negative floats
// order as their bits do, so this bisects those, moving each bound on to the nearest weight that exists.
template <bool kByMass>
__device__ float raise_floor(const float* weights, int vocab, float floor, u64 needed) {
  unsigned low = __float_as_uint(floor), high = __float_as_uint(kWeightOne);
  while (low < high) {
    const unsigned middle = high - (high - low) / 2;
    u64 kept = 0;
    unsigned least_kept = ~0u, most_dropped = 0;
    for_each(weights, vocab, [&](int, float weight) {
      const unsigned bits = __float_as_uint(weight);
      if (bits >= middle) {
        kept += kByMass ? static_cast<unsigned>(weight) : 1;
        least_kept = min(least_kept, bits);
      } else {
        most_dropped = Max()(most_dropped, bits);
      }
    });
    if (block_reduce(kept, Sum()) >= needed) {
      low = ~block_reduce(~least_kept, Max());
    } else {
      high = block_reduce(most_dropped, Max());
    }
  }
  return __uint_as_float(low);
}

// The token at which the running sum of weights passes `target`. Each round narrows it to one warp's part.
__device__ int token_at(const float* weights, int vocab, float floor, u64 target) {
  __shared__ u64 masses[kWarp];
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  int first = 0, end = vocab;
  while (end - first > 1) {
    const int part = (end - first + warps - 1) / warps;
    const int own_end = min(first + (warp + 1) * part, end);
    u64 mass = 0;
#pragma unroll 8
    for (int i = first + warp * part + threadIdx.x % kWarp; i < own_end; i += kWarp)
      mass += weights[i] >= floor ? static_cast<unsigned>(weights[i]) : 0;
    mass = warp_reduce(mass, Sum());
    __syncthreads();
    if (threadIdx.x % kWarp == 0) masses[warp] = mass;
    __syncthreads();
    for (int w = 0; target >= masses[w]; ++w) {
      target -= masses[w];
      first += part;
    }
    end = min(first + part, end);
  }
  return first;
}

__device__ inline u64 mix(u64 z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

// Needs at least two warps.
extern "C" __global__ void __launch_bounds__(1024) draw(float* logits, const DrawSettings* settings, int* out, i64 vocab) {
  wait_for_previous_kernel();
  float* row = logits + blockIdx.x * vocab;
  const DrawSettings setting = settings[blockIdx.x];
  int token = best_token(row, vocab);
  if (token != kNoToken && setting.temperature != 0) {
    const float best = row[token];
    __syncthreads();  // everyone has the best logit before it is overwritten
    for_each(row, vocab, [&](int i, float logit) {
      row[i] = floorf(expf((logit - best) / setting.temperature) * kWeightOne);
    });
    float floor = Max()(floorf(setting.min_p * kWeightOne), 1.0f);
    if (setting.top_k > 0 && setting.top_k < vocab) floor = raise_floor<false>(row, vocab, floor, setting.top_k);
    u64 total = mass_from(row, vocab, floor);
    if (setting.top_p < 1) {
      const u64 needed = ceil(static_cast<double>(setting.top_p) * total);
      floor = raise_floor<true>(row, vocab, floor, Max()(needed, 1ull));
      total = mass_from(row, vocab, floor);
    }
    const u64 random = mix(mix(setting.seed) + (setting.position + 1ull) * 0x9E3779B97F4A7C15ull);
    token = token_at(row, vocab, floor, __umul64hi(random, total));
  }
  if (threadIdx.x == 0) out[blockIdx.x] = token;
}

extern "C" __global__ void __launch_bounds__(1024) log_softmax(float* logits, i64 vocab) {
  wait_for_previous_kernel();
  float* row = logits + blockIdx.x * vocab;
  const float best = row[Max()(best_token(row, vocab), 0)];
  float sum = 0;
  for_each(row, vocab, [&](int, float logit) { sum += expf(logit - best); });
  const float log_sum = logf(block_reduce(sum, Sum()));
  for_each(row, vocab, [&](int i, float logit) { row[i] = logit - best - log_sum; });
}
