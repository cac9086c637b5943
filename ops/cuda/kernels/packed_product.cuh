// What the two products with quantized weights share, which is all that sets the order of sums.
//
// The tensor cores multiply the codes' exact values, and the factors are applied to the sums in float32. So weights are
// never rounded. The inputs are cut into slices by their number alone. A slice adds up its groups in order, and then
// the slices are added in order. So a row has the same bits in any batch, from either kernel.
//
// The weights are the left side of each `mma`, and a tile of eight rows of activations is the right.
#pragma once
#include "packed.cuh"

constexpr int kSlices = SLICES;
constexpr int kTileRows = 8, kRowTiles = BLOCK_ROWS / kTileRows;
constexpr int kPrefetchedBlocks = 2;
constexpr int kWarpOutputs = kWarp / 4 * kOutputs;

// A minimum or a zero point counts once for each of its inputs, so it is multiplied by the sum of their activations.
constexpr bool kNeedsInputSums = Minimum::kStored || kFloatZero;
// A run is the inputs whose products are summed before the factors are applied: a group, or half of one.
constexpr int kRuns = Scale::kByHalf || Minimum::kByHalf || (kFloatZero && Zero::kByHalf) ? 2 : 1;
constexpr int kRunHalves = 2 / kRuns;

// A number for each of the two rows of a tile whose results this thread holds.
struct alignas(8) RowPair {
  float of[2];
};

struct GroupInputs {
  Quad halves[2];
};

struct GroupWeights {
  Unpacked halves[2][kOutputs];

  __device__ GroupWeights(const PackedGroup& packed, int group) {
#pragma unroll
    for (int i = 0; i < 2 * kOutputs; ++i) halves[i % 2][i / 2] = packed.unpack(group, i % 2, i / 2);
  }
};

// The rows of the result that this thread block computes, and their matrix. `row_tiles.py` explains the arguments.
struct BlockRows {
  const int* listed;
  int matrix, first, ways, rows;

  __device__ BlockRows(const int* tile_matrices, const int* tile_rows, int all_ways, int all_rows)
      : listed(tile_rows ? tile_rows + blockIdx.x * BLOCK_ROWS : nullptr), ways(all_ways), rows(all_rows) {
    const unsigned way_tiles = gridDim.x / ways, way = blockIdx.x / way_tiles;
    first = blockIdx.x % way_tiles * BLOCK_ROWS * ways + way;
    if (tile_matrices) wait_for_previous_kernel();
    matrix = tile_matrices ? tile_matrices[blockIdx.x] : way;
  }

  // Past the last row, this is kNone.
  __device__ int row(int index) const {
    return listed ? listed[index] : first + index * ways < rows ? first + index * ways : kNone;
  }

  // Moves from the start of the stack to this block's matrix.
  __device__ void find_matrix(const unsigned*& weights, const float*& bias, int outputs, int inputs) const {
    weights += i64{matrix} * divide_up(outputs, kPanel) * kPanel * row_words(inputs);
    if (bias) bias += i64{matrix} * outputs;
  }
};

// Within its tile, the row whose activations this thread loads. Its outputs are the same share of the warp's.
__device__ inline int row_of_thread() { return threadIdx.x % kWarp / 4; }

__device__ inline int blocks_per_slice(int inputs) { return divide_up(divide_up(inputs, kBlock), kSlices); }

// This thread's weights. A warp that reaches past the last output repeats the last panel.
__device__ inline const Words* find_thread_row(const unsigned* weights, int warp_output, int outputs, int inputs) {
  const int output = warp_output + row_of_thread() * kOutputs;
  return find_row(weights, min(output, (outputs - 1) / kPanel * kPanel + output % kPanel), inputs);
}

// Brings the warp's weights for some blocks of inputs to the L2 cache.
__device__ inline void prefetch_blocks(const unsigned* weights, int warp_output, int outputs, int inputs, int first,
                                       int end) {
  const int words = min(end * kBlockWords, row_words(inputs)) - first * kBlockWords;
#pragma unroll
  for (int panel = 0; panel < kWarpOutputs; panel += kPanel)
    if (words > 0 && warp_output + panel < outputs)
      prefetch(find_block(find_row(weights, warp_output + panel, inputs), first), words * kPanel * 4);
}

// A product with ones leaves each sum with the threads that hold that row's results.
__device__ inline RowPair sum_inputs(const GroupInputs& x, int run) {
  const unsigned ones[2] = {pair_of(1), pair_of(1)};
  float sums[4] = {};
#pragma unroll
  for (int half = run; half < run + kRunHalves; ++half) mma(ones, ones, x.halves[half].pairs, sums);
  return {sums[0], sums[1]};
}

__device__ inline void add_run(const GroupWeights& weights, const GroupInputs& x, int run, RowPair input_sums,
                               RowPair (&totals)[kOutputs]) {
#pragma unroll
  for (int top = 0; top < kOutputs; top += 2) {
    float sums[4] = {};
#pragma unroll
    for (int half = run; half < run + kRunHalves; ++half) {
      const Unpacked* own = weights.halves[half];
      mma(own[top].values.pairs, own[top + 1].values.pairs, x.halves[half].pairs, sums);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Unpacked& factors = weights.halves[run][top + i / 2];
      float& total = totals[top + i / 2].of[i % 2];
      if constexpr (kFloatZero) sums[i] = fmaf(-factors.zero, input_sums.of[i % 2], sums[i]);
      total = fmaf(factors.scale, sums[i], total);
      if constexpr (Minimum::kStored) total = fmaf(-factors.minimum, input_sums.of[i % 2], total);
    }
  }
}

// `out` holds float32 if `wide`, and 16-bit values otherwise.
__device__ inline void store_result(float result, void* out, i64 place, bool wide) {
  if (wide) static_cast<float*>(out)[place] = result;
  else static_cast<Element*>(out)[place] = narrow(result);
}
