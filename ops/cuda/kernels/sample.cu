// Samples a token from each row of logits, in one thread block a row. `ReferenceOps.sample` defines the result.
//
// Logits become integer weights, whose sums are the same in any order. Min-p, top-k and top-p then each raise a floor,
// below which a token is left out, so nothing needs to be sorted.
#include "common.cuh"

struct SampleSettings {
  u64 seed;
  int position, top_k;
  float temperature, top_p, min_p;
  int unused;
};

constexpr float kWeightOne = 2147483648.0f;
constexpr int kNoToken = -1;

// Visits this thread's share of a row, with several loads in flight at once. Rows need not be 16-byte aligned.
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

// The token with the largest logit (the first in a tie), or kNoToken if that is not finite. A NaN counts as largest.
__device__ int best_token(const float* row, int vocab) {
  u64 best = 0;
  for_each(row, vocab, [&](int i, float logit) { best = Max()(best, sort_key(logit, i)); });
  best = block_reduce(best, Max());
  const unsigned ordered = best >> 32;
  return ordered > 0x007FFFFFu && ordered < 0xFF800000u ? index_of(best) : kNoToken;
}

constexpr int kBinBits = 10, kBins = 1 << kBinBits;

// Each bin is a 64-bit sum kept as two halves, because only 32-bit atomic additions are fast in shared memory.
struct Histogram {
  unsigned low[kBins], high[kBins];
  u64 groups[kBins / kWarp];  // each the sum of 32 neighbouring bins

  __device__ u64 at(int bin) const { return static_cast<u64>(high[bin]) << 32 | low[bin]; }

  __device__ void add(int bin, unsigned amount) {
    if (atomicAdd(&low[bin], amount) + amount < amount) atomicAdd(&high[bin], 1u);
  }

  // `count` is called by every thread, and adds that thread's amounts.
  template <class Count>
  __device__ void fill(Count count) {
    __syncthreads();  // the last round's bins may still be being read
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) low[bin] = high[bin] = 0;
    __syncthreads();
    count();
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) {
      const u64 sum = warp_reduce(at(bin), Sum());
      if (bin % kWarp == 0) groups[bin / kWarp] = sum;
    }
    __syncthreads();
  }

  __device__ u64 total() const { return warp_reduce(groups[threadIdx.x % kWarp], Sum()); }

  // Adds up the bins from the highest down, and returns the one at which the sum reaches `needed`.
  // The sum of the bins above that one is subtracted from `needed`.
  __device__ int bin_that_reaches(u64& needed) const {
    int group = kBins / kWarp - 1;
    for (; groups[group] < needed; --group) needed -= groups[group];
    int bin = group * kWarp + kWarp - 1;
    for (; at(bin) < needed; --bin) needed -= at(bin);
    return bin;
  }
};

// Raises `floor` as far as it can go while the tokens at or above it still add up to `need(total)`. Tokens are added up
// by their number for top-k, or with kByMass by their weight for top-p.
// This is a radix select, which works because positive floats are ordered as their bits are. Each round makes a
// histogram over one range of bits, and the next round looks inside the bin at which the sum reached what is needed.
template <bool kByMass, class Need>
__device__ float raise_floor(Histogram& histogram, const float* weights, int vocab, float floor, Need need) {
  unsigned first = __float_as_uint(1.0f);
  u64 needed = 0;
  for (int shift = 18;; shift -= 9) {  // the weights from 1 to 2^31 span 28 bits
    const unsigned span = needed ? 1u << (shift + 9) : 1u << 28;
    histogram.fill([&] {
      for_each(weights, vocab, [&](int, float weight) {
        const unsigned offset = __float_as_uint(weight) - first;
        if (weight >= floor && offset < span) histogram.add(offset >> shift, kByMass ? static_cast<unsigned>(weight) : 1);
      });
    });
    if (!needed) {
      const u64 total = histogram.total();
      needed = need(total);
      if (needed >= total) return floor;
    }
    const int bin = histogram.bin_that_reaches(needed);
    first += bin << shift;
    const u64 least_member = kByMass ? static_cast<unsigned>(__uint_as_float(first)) : 1;
    const bool needs_whole_bin = histogram.at(bin) - least_member < needed;
    if (needs_whole_bin || shift == 0) return Max()(floor, __uint_as_float(first));
  }
}

// The token at which the running sum of weights passes the fraction `random` / 2^64 of their total. In each round,
// every warp sums one part of the remaining range, and the search goes on in the part that contains the token.
__device__ int token_at(const float* weights, int vocab, float floor, u64 random) {
  __shared__ u64 masses[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  int first = 0, end = vocab;
  u64 target = 0;
  while (end - first > 1) {
    const int part = (end - first + warps - 1) / warps;
    const int own_end = min(first + (warp + 1) * part, end);
    u64 mass = 0;
#pragma unroll 8
    for (int i = first + warp * part + lane; i < own_end; i += kWarp)
      mass += weights[i] >= floor ? static_cast<unsigned>(weights[i]) : 0;
    mass = warp_reduce(mass, Sum());
    __syncthreads();
    if (lane == 0) masses[warp] = mass;
    __syncthreads();
    if (end - first == vocab) target = __umul64hi(random, warp_reduce(lane < warps ? masses[lane] : 0, Sum()));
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
extern "C" __global__ void __launch_bounds__(1024) sample(float* logits, const SampleSettings* settings, int* out,
                                                          i64 vocab) {
  wait_for_previous_kernel();
  float* row = logits + blockIdx.x * vocab;
  const SampleSettings setting = settings[blockIdx.x];
  int token = best_token(row, vocab);
  if (token != kNoToken && setting.temperature != 0) {
    const float best = row[token];
    __syncthreads();  // everyone has the best logit before it is overwritten
    for_each(row, vocab, [&](int i, float logit) {
      row[i] = floorf(expf((logit - best) / setting.temperature) * kWeightOne);
    });
    float floor = Max()(floorf(setting.min_p * kWeightOne), 1.0f);
    __shared__ Histogram histogram;
    if (setting.top_k > 0 && setting.top_k < vocab)
      floor = raise_floor<false>(histogram, row, vocab, floor, [&](u64) { return setting.top_k; });
    if (setting.top_p < 1)
      floor = raise_floor<true>(histogram, row, vocab, floor, [&](u64 total) {
        return Max()(static_cast<u64>(ceil(static_cast<double>(setting.top_p) * total)), 1ull);
      });
    __syncthreads();  // from here on, a thread reads weights that others wrote
    const u64 random = mix(mix(setting.seed) + (setting.position + 1ull) * 0x9E3779B97F4A7C15ull);
    token = token_at(row, vocab, floor, random);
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
