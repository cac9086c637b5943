// The product of a few rows with quantized weights, which is bound by reading them. A thread block takes a panel or
// two, and each of its warps one slice of the inputs, so that even a small matrix keeps many loads in flight.
#include "packed_product.cuh"

constexpr int kBatchGroups = kGroupsPerBlock / kRowTiles;  // as many as the registers hold

static_assert(BLOCK_ROWS <= kWarp, "a thread looks up each row");

using Totals = RowPair[kRowTiles][kOutputs];

__device__ inline void add_group(const GroupWeights& weights, const GroupInputs& x, RowPair (&totals)[kOutputs]) {
#pragma unroll
  for (int run = 0; run < kRuns; ++run)
    add_run(weights, x, run, kNeedsInputSums ? sum_inputs(x, run) : RowPair{}, totals);
}

// All of a batch's loads are in flight together.
__device__ inline void add_batch(const Words* block, int first_group, const Quad* const (&x)[kRowTiles],
                                 int first_input, Totals& totals) {
  PackedGroup packed[kBatchGroups];
#pragma unroll
  for (int i = 0; i < kBatchGroups; ++i) packed[i].load(block, first_group + i);
  wait_for_previous_kernel();  // no kernel writes weights, so their loads need not wait
  GroupInputs inputs[kBatchGroups][kRowTiles];
#pragma unroll
  for (int i = 0; i < kBatchGroups; ++i)
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      const Quad* first = x[tile] + (first_input + first_group * kGroup) / kQuad + i * kGroup / kQuad;
      inputs[i][tile] = {first[0], first[kHalf / kQuad]};
    }
#pragma unroll
  for (int i = 0; i < kBatchGroups; ++i) {
    const GroupWeights weights(packed[i], first_group + i);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) add_group(weights, inputs[i][tile], totals[tile]);
  }
}

// A row's last block may lack groups, and its last group inputs.
__device__ inline void add_short_block(const Words* block, const Quad* const (&x)[kRowTiles], int first_input,
                                       int inputs, Totals& totals) {
  wait_for_previous_kernel();
#pragma unroll 1
  for (int group = 0; first_input + group * kGroup < inputs; ++group) {
    PackedGroup packed;
    packed.load(block, group);
    const GroupWeights weights(packed, group);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      GroupInputs own = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int input = first_input + group * kGroup + half * kHalf;
        if (input + quad_of_thread() * kQuad < inputs) own.halves[half] = x[tile][input / kQuad];
      }
      add_group(weights, own, totals[tile]);
    }
  }
}

// The grid is (rows, outputs), and there is a warp for each slice that has inputs. `repeats` rows of `out` read each
// row of `x`.
extern "C" __global__ void __launch_bounds__(kSlices * kWarp, kRowTiles == 1 ? 2 : 1)
    sliced_product(const Quad* x, const unsigned* weights, const float* bias, void* out, i64 rows, i64 outputs,
                   i64 inputs, i64 out_width, i64 wide, i64 repeats, const int* tile_matrices, const int* tile_rows,
                   i64 ways) {
  __shared__ float by_slice[kSlices][BLOCK_ROWS][kWarpOutputs + 1];
  // What only the last lines need waits here, since the loop has no register to spare.
  __shared__ int out_rows[BLOCK_ROWS];
  __shared__ const float* own_bias;
  const BlockRows own_rows(tile_matrices, tile_rows, ways, rows);
  if (own_rows.matrix == kNone) return;
  own_rows.find_matrix(weights, bias, outputs, inputs);
  if (threadIdx.x < BLOCK_ROWS) out_rows[threadIdx.x] = own_rows.row(threadIdx.x);
  if (threadIdx.x == 0) own_bias = bias;
  const int slice = threadIdx.x / kWarp, first_output = blockIdx.y * kWarpOutputs;
  const int first = slice * blocks_per_slice(inputs);
  const int end = min(first + blocks_per_slice(inputs), divide_up(inputs, kBlock));
  prefetch_blocks(weights, first_output, outputs, inputs, first + 1, min(first + 1 + kPrefetchedBlocks, end));

  const Words* row = find_thread_row(weights, first_output, outputs, inputs);
  const Quad* own_x[kRowTiles];
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {  // row 0 stands in for those that are missing
    const unsigned own_row = Max()(own_rows.row(tile * kTileRows + row_of_thread()), 0);
    own_x[tile] = x + own_row / static_cast<unsigned>(repeats) * (inputs / kQuad) + quad_of_thread();
  }
  Totals totals = {};
#pragma unroll 1
  for (int block = first; block < min(end, static_cast<int>(inputs / kBlock)); ++block) {
#pragma unroll 1
    for (int batch = 0; batch < kGroupsPerBlock / kBatchGroups; ++batch)
      add_batch(find_block(row, block), batch * kBatchGroups, own_x, block * kBlock, totals);
    const int ahead = block + kPrefetchedBlocks + 1;
    if (ahead < end) prefetch_blocks(weights, first_output, outputs, inputs, ahead, ahead + 1);
  }
  if (end * kBlock > inputs) add_short_block(find_block(row, end - 1), own_x, (end - 1) * kBlock, inputs, totals);

#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile)
#pragma unroll
    for (int i = 0; i < 2 * kOutputs; ++i)
      by_slice[slice][tile * kTileRows + 2 * quad_of_thread() + i % 2][row_of_thread() * kOutputs + i / 2] =
          totals[tile][i / 2].of[i % 2];
  __syncthreads();
  for (int i = threadIdx.x; i < BLOCK_ROWS * kWarpOutputs; i += blockDim.x) {
    const int own_row = i / kWarpOutputs, own_output = i % kWarpOutputs, output = first_output + own_output;
    const int out_row = out_rows[own_row];
    if (out_row == kNone || output >= outputs) continue;
    float result = 0;
#pragma unroll
    for (unsigned one = 0; one < kSlices; ++one)
      if (one < blockDim.x / kWarp) result += by_slice[one][own_row][own_output];
    store_result(own_bias ? result + own_bias[output] : result, out, out_row * out_width + output, wide);
  }
}
