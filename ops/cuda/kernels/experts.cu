// Chooses each row's experts, groups the rows by expert for the products, and adds up their results.
#include "common.cuh"

constexpr int kMaxExperts = 1024;  // MAX_EXPERTS in ops/kernels.py

// How many of the keys are larger than the one at `index`.
__device__ inline int rank_of(const u64* keys, int count, int index) {
  int larger = 0;
  for (int i = 0; i < count; ++i) larger += keys[i] > keys[index];
  return larger;
}

// Whether this thread's expert is in one of the best groups, going by the sum of each group's two best merits.
__device__ inline bool is_in_top_group(float merit, int experts, int groups, int top_groups) {
  __shared__ float merits[kMaxExperts];
  __shared__ u64 keys[kMaxExperts];
  const int own = threadIdx.x, size = experts / groups;
  merits[own] = merit;
  __syncthreads();
  if (own < groups) {
    float best = minus_infinity(), second = best;
    for (int i = own * size; i < (own + 1) * size; ++i) {
      second = fmaxf(second, fminf(best, merits[i]));
      best = fmaxf(best, merits[i]);
    }
    keys[own] = sort_key(best + second, own);
  }
  __syncthreads();
  return own < experts && rank_of(keys, groups, own / size) < top_groups;
}

// A thread block takes a row, with a thread for each expert. No two keys are equal, so each place among the choices
// goes to exactly one expert, even in a row of NaN.
extern "C" __global__ void __launch_bounds__(kMaxExperts)
    route(const float* logits, const float* choice_bias, const float* expert_scales, int* choices, float* weights,
          i64 experts, i64 top_k, i64 groups, i64 top_groups, i64 softmax, i64 normalize, float epsilon, float scale) {
  __shared__ u64 keys[kMaxExperts];
  wait_for_previous_kernel();
  const int expert = threadIdx.x;
  const bool real = expert < experts;
  const float* row = logits + blockIdx.x * experts;
  const float logit = real ? row[expert] : 0;
  float score, merit = logit;  // a softmax keeps the logits' order, but its rounding could make ties of them
  if (softmax) {
    const float largest = row[index_of(block_reduce(real ? sort_key(logit, expert) : 0, Max()))];
    score = real ? expf(logit - largest) : 0;
    score /= block_reduce(score, Sum());
  } else {
    score = 1 / (1 + expf(-logit));
    merit = choice_bias && real ? score + choice_bias[expert] : score;
  }
  if (top_groups < groups && !is_in_top_group(merit, experts, groups, top_groups)) merit = minus_infinity();
  keys[expert] = sort_key(merit, expert);
  __syncthreads();
  const int place = real ? rank_of(keys, experts, expert) : top_k;
  if (normalize) score /= block_reduce(place < top_k ? score : 0, Sum()) + epsilon;
  if (place >= top_k) return;
  choices[blockIdx.x * top_k + place] = expert;
  weights[blockIdx.x * top_k + place] = score * scale * (expert_scales ? expert_scales[expert] : 1);
}

// Fills the two lists that `row_tiles.py` describes, in one thread block. Which tile a row lands in, and where, is left
// to chance, because no result depends on it.
extern "C" __global__ void __launch_bounds__(1024)
    group_rows(const int* choices, int* tile_matrices, int* tile_rows, i64 rows, i64 matrices, i64 tiles,
               i64 tile_size) {
  __shared__ unsigned counts[kMaxExperts], next_place[kMaxExperts], tiles_taken;
  for (int matrix = threadIdx.x; matrix < matrices; matrix += blockDim.x) counts[matrix] = 0;
  if (threadIdx.x == 0) tiles_taken = 0;
  wait_for_previous_kernel();
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) tile_matrices[tile] = kNone;
  for (int place = threadIdx.x; place < tiles * tile_size; place += blockDim.x) tile_rows[place] = kNone;
  __syncthreads();
#pragma unroll 4
  for (int row = threadIdx.x; row < rows; row += blockDim.x) atomicAdd(&counts[choices[row]], 1);
  __syncthreads();
  for (int matrix = threadIdx.x; matrix < matrices; matrix += blockDim.x) {
    const int needed = divide_up(counts[matrix], tile_size), first = atomicAdd(&tiles_taken, needed);
    next_place[matrix] = first * tile_size;
    for (int tile = first; tile < first + needed; ++tile) tile_matrices[tile] = matrix;
  }
  __syncthreads();
#pragma unroll 4
  for (int row = threadIdx.x; row < rows; row += blockDim.x) tile_rows[atomicAdd(&next_place[choices[row]], 1)] = row;
}

// `width` is in packs.
extern "C" __global__ void add_choices(const Pack* x, const float* weights, Pack* out, i64 width, i64 top_k, i64 add) {
  wait_for_previous_kernel();
  if (column() >= width) return;
  Pack& target = out[blockIdx.x * width + column()];
  Floats sums = {};
  if (add) sums = widen(target);
#pragma unroll 4
  for (i64 choice = blockIdx.x * top_k; choice < (blockIdx.x + 1) * top_k; ++choice) {
    const Floats values = widen(x[choice * width + column()]);
    for (int j = 0; j < kPack; ++j) sums.at[j] = fmaf(values.at[j], weights[choice], sums.at[j]);
  }
  target = narrow(sums);
}

extern "C" __global__ void choice_slots(const int* slots, const int* choices, int* out, i64 top_k, i64 matrices) {
  wait_for_previous_kernel();
  if (column() >= top_k) return;
  const i64 place = blockIdx.x * top_k + column(), slot = slots[blockIdx.x];
  out[place] = slot < 0 ? kNone : slot * matrices + (choices ? choices[place] : column());
}
