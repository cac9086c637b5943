// The product of many rows with quantized weights, which is bound by arithmetic. A thread block's warps share their
// rows through shared memory. Each has outputs of its own, and unpacks their weights once for all the rows.
#include "packed_product.cuh"

constexpr int kWarps = WARPS;
constexpr int kStageGroups = 4, kStageInputs = kStageGroups * kGroup, kStagePacks = kStageInputs / kPack;

// The activations of a few groups. The padding spreads the rows of a tile over the banks of shared memory.
struct alignas(16) Stage {
  Quad rows[BLOCK_ROWS][(kStageInputs + kHalf) / kQuad];

  __device__ void start_filling(const Pack* x, const int* x_rows, int first_input, int inputs) {
    const int pack = threadIdx.x % kStagePacks, input = first_input + pack * kPack;
#pragma unroll
    for (int first = 0; first < BLOCK_ROWS; first += kWarps * kWarp / kStagePacks) {
      const int row = first + threadIdx.x / kStagePacks;
      const bool real = x_rows[row] != kNone && input < inputs;
      const i64 source = real ? i64{x_rows[row]} * (inputs / kPack) + input / kPack : 0;
      start_copy(&rows[row][pack * kPack / kQuad], x + source, real);
    }
  }

  __device__ GroupInputs read(int tile, int group) const {
    const Quad* first = &rows[tile * kTileRows + row_of_thread()][group * kGroup / kQuad + quad_of_thread()];
    return {first[0], first[kHalf / kQuad]};
  }
};
static_assert(BLOCK_ROWS * kStagePacks % (kWarps * kWarp) == 0, "every thread copies the same number of packs");
static_assert(BLOCK_ROWS <= kWarps * kWarp, "a thread looks up each row");

// All warps need the same sums of a stage's activations, so each computes a share.
struct InputSums {
  RowPair of[kStageGroups][kRuns][kRowTiles][kTileRows / 2];

  __device__ void compute(const Stage& stage) {
#pragma unroll
    for (int first = 0; first < kStageGroups * kRowTiles; first += kWarps) {
      const int share = first + threadIdx.x / kWarp, group = share % kStageGroups, tile = share / kStageGroups;
      const GroupInputs x = stage.read(tile, group);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const RowPair sums = sum_inputs(x, run);
        if (row_of_thread() == 0) of[group][run][tile][quad_of_thread()] = sums;
      }
    }
    __syncthreads();
  }
};

// The grid is (rows, outputs), so that the thread blocks which read the same weights run side by side. `repeats` rows
// of `out` read each row of `x`.
extern "C" __global__ void __launch_bounds__(kWarps * kWarp, 1)
    tiled_product(const Pack* x, const unsigned* weights, const float* bias, void* out, i64 rows, i64 outputs,
                  i64 inputs, i64 out_width, i64 wide, i64 repeats, const int* tile_matrices, const int* tile_rows,
                  i64 ways) {
  __shared__ Stage stages[2];
  __shared__ InputSums input_sums;
  __shared__ int x_rows[BLOCK_ROWS], out_rows[BLOCK_ROWS];
  const BlockRows own_rows(tile_matrices, tile_rows, ways, rows);
  if (own_rows.matrix == kNone) return;
  own_rows.find_matrix(weights, bias, outputs, inputs);
  if (threadIdx.x < BLOCK_ROWS) {
    const int own_row = out_rows[threadIdx.x] = own_rows.row(threadIdx.x);
    x_rows[threadIdx.x] = own_row == kNone ? kNone : own_row / static_cast<int>(repeats);
  }
  __syncthreads();
  const int first_output = (blockIdx.y * kWarps + threadIdx.x / kWarp) * kWarpOutputs;
  const unsigned groups = divide_up(inputs, kGroup), slice_groups = blocks_per_slice(inputs) * kGroupsPerBlock;
  const Words* row = find_thread_row(weights, first_output, outputs, inputs);
  prefetch_blocks(weights, first_output, outputs, inputs, 0, kPrefetchedBlocks);
  wait_for_previous_kernel();
  stages[0].start_filling(x, x_rows, 0, inputs);
  PackedGroup next;  // loaded while the group before it is multiplied
  next.load(row, 0);

  RowPair results[kRowTiles][kOutputs] = {};
  for (unsigned first = 0; first < groups;) {
    RowPair totals[kRowTiles][kOutputs] = {};
    for (const unsigned end = min(first + slice_groups, groups); first < end; first += kStageGroups) {
      const Stage& stage = stages[first / kStageGroups % 2];
      finish_copies();
      __syncthreads();
      if (const unsigned following = first + kStageGroups; following < groups)
        stages[following / kStageGroups % 2].start_filling(x, x_rows, following * kGroup, inputs);
      if (first % kGroupsPerBlock == 0) {
        const int ahead = first / kGroupsPerBlock + kPrefetchedBlocks;
        prefetch_blocks(weights, first_output, outputs, inputs, ahead, ahead + 1);
      }
      if constexpr (kNeedsInputSums) input_sums.compute(stage);
      // Past the last group the activations are zeros, and its weights serve again.
#pragma unroll 1
      for (unsigned group = 0; group < kStageGroups; ++group) {
        const GroupWeights unpacked(next, min(first + group, groups - 1) % kGroupsPerBlock);
        const unsigned coming = min(first + group + 1, groups - 1);
        next.load(find_block(row, coming / kGroupsPerBlock), coming % kGroupsPerBlock);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          const GroupInputs own = stage.read(tile, group);
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            const RowPair sums = kNeedsInputSums ? input_sums.of[group][run][tile][quad_of_thread()] : RowPair{};
            add_run(unpacked, own, run, sums, totals[tile]);
          }
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile)
#pragma unroll
      for (int i = 0; i < 2 * kOutputs; ++i) results[tile][i / 2].of[i % 2] += totals[tile][i / 2].of[i % 2];
  }

#pragma unroll
  for (int own = 0; own < kOutputs; ++own) {
    const int output = first_output + row_of_thread() * kOutputs + own;
    const float added = bias && output < outputs ? bias[output] : 0;
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int own_row = out_rows[i / 2 * kTileRows + 2 * quad_of_thread() + i % 2];
      if (own_row != kNone && output < outputs)
        store_result(results[i / 2][own].of[i % 2] + added, out, own_row * out_width + output, wide);
    }
  }
}
