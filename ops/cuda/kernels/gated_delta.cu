// Gated DeltaNet's recurrence, compiled for a KEY_SIZE. `DeltaRule` in operands.py has the formulas.
//
// The columns of a head's state never meet, so each panel of 16 has a thread block of its own, which keeps it in
// registers through all of a sequence's rows. A thread holds four columns of every 16th key. Prefill is that same loop,
// row after row, so a token gets the same bits however the steps are cut.
//
// Rows come in tiles. While one tile runs, the next is on its way from memory. Whatever does not depend on the state
// is done for a whole tile at once: the norms and gates before it, and the last sums of the outputs after it.
#include "states.cuh"

constexpr int kPanel = 16;
constexpr int kSlices = 16;  // how many threads share a column. They are in one warp
constexpr int kThreads = kSlices * kPanel / kQuad;  // DELTA_THREADS in recurrent.py
constexpr int kWarpQuads = kWarp / kSlices;  // neighbouring threads hold neighbouring quads, which fill a 32-byte sector
constexpr int kKeys = (KEY_SIZE + kSlices - 1) / kSlices;  // of each thread

// Eight threads fetch a row: four its query and four its key, and each of them two of the panel's values.
constexpr int kRowThreads = 8, kVectorThreads = kRowThreads / 2;
constexpr int kTileRows = kThreads / kRowThreads;
constexpr int kPacks = (KEY_SIZE / kPack + kVectorThreads - 1) / kVectorThreads;  // of each thread

// One thread's share of a row, as it is in memory. What the row or the head does not have is zero.
struct Fetched {
  Pack packs[kPacks];
  unsigned values;
  Element b, a;
  int copy;
};

struct Row {
  Floats vectors[2][kPacks * kVectorThreads];  // the query and the key, normalized
  Quad values[kPanel / kQuad];
  float strength, decay;
  int copy;

  __device__ float query(int i) const { return vectors[0][i / kPack].at[i % kPack]; }
  __device__ float key(int i) const { return vectors[1][i / kPack].at[i % kPack]; }
};

__device__ inline void prepare_row(const Fetched& fetched, int lane, float rate, float time_bias, Row& row) {
  float squares = 0;
#pragma unroll
  for (Pack pack : fetched.packs)
    for (float value : widen(pack).at) squares = fmaf(value, value, squares);
  for (int distance = kVectorThreads / 2; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  const bool is_key = lane >= kVectorThreads;
  const float scale = rsqrtf((squares + 1e-6f) * (is_key ? 1 : KEY_SIZE));
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    Floats values = widen(fetched.packs[i]);
    for (float& value : values.at) value *= scale;
    row.vectors[is_key][i * kVectorThreads + lane % kVectorThreads] = values;
  }
  for (int j = 0; j < 2; ++j)
    row.values[lane / 2].at[lane % 2 * 2 + j] = widen(static_cast<Element>(fetched.values >> 16 * j));
  if (lane) return;
  row.strength = sigmoid(widen(fetched.b));
  row.decay = expf(rate * softplus(widen(fetched.a) + time_bias));
  row.copy = fetched.copy;
}

// Takes this thread's part of the state past a row. Returns that part's share of the outputs.
__device__ inline Quad advance(const Row& row, int slice, int quad, Quad (&state)[kKeys]) {
  float keys[kKeys];
  Quad recalled = {}, change, outputs = {};
#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    keys[i] = row.key(i * kSlices + slice);
    for (int j = 0; j < kQuad; ++j) recalled.at[j] = fmaf(keys[i], state[i].at[j], recalled.at[j]);
  }
#pragma unroll
  for (int distance = kWarp / 2; distance >= kWarpQuads; distance /= 2)
    for (float& sum : recalled.at) sum += __shfl_xor_sync(~0u, sum, distance);
  const float decay = row.decay;
  for (int j = 0; j < kQuad; ++j) change.at[j] = row.strength * fmaf(-decay, recalled.at[j], row.values[quad].at[j]);
#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    const float query = row.query(i * kSlices + slice);
    for (int j = 0; j < kQuad; ++j) {
      state[i].at[j] = fmaf(keys[i], change.at[j], decay * state[i].at[j]);
      outputs.at[j] = fmaf(query, state[i].at[j], outputs.at[j]);
    }
  }
  return outputs;
}

// The grid is (panels of all heads, sequences). `gates` points at the first row's first b.
extern "C" __global__ void __launch_bounds__(kThreads)
    gated_delta(float* data, const int* tables, i64 block_stride, i64 page_floats, i64 offset, const int* row_starts,
                const int* sources, const int* targets, const int* copies, const Element* qkv, const Element* gates,
                const float* rates, const float* time_biases, Element* out, i64 gates_width, i64 key_heads, i64 heads,
                i64 value_size) {
  __shared__ Row tile[kTileRows];
  __shared__ Quad shares[kTileRows][kSlices + 1][kPanel / kQuad];  // the spare slice puts rows in different banks
  wait_for_previous_kernel();
  const int start = row_starts[blockIdx.y], end = row_starts[blockIdx.y + 1];
  if (start == end) return;

  // This thread's part in fetching a tile, and in storing its outputs.
  const int panels = divide_up(value_size, kPanel), head = blockIdx.x / panels;
  const int tile_row = threadIdx.x / kRowThreads, lane = threadIdx.x % kRowThreads;
  const int value = blockIdx.x % panels * kPanel + 2 * lane;
  const int key_head = head / (static_cast<int>(heads) / static_cast<int>(key_heads));
  const i64 key_width = key_heads * KEY_SIZE, value_width = heads * value_size;
  const auto fetch = [&](int row) {
    Fetched fetched = {};
    if (row >= end) return fetched;
    const Element* own = qkv + row * (2 * key_width + value_width);
    const Pack* vector = reinterpret_cast<const Pack*>(own + lane / kVectorThreads * key_width + key_head * KEY_SIZE);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int pack = i * kVectorThreads + lane % kVectorThreads;
      if (pack < KEY_SIZE / kPack) fetched.packs[i] = vector[pack];
    }
    if (value < value_size)
      fetched.values = *reinterpret_cast<const unsigned*>(own + 2 * key_width + head * value_size + value);
    fetched.b = gates[row * gates_width + head];
    fetched.a = gates[row * gates_width + heads + head];
    fetched.copy = copies[row];
    return fetched;
  };
  Fetched next = fetch(start + tile_row);
  const float rate = rates[head], time_bias = time_biases[head];

  // Its part of the state.
  const States states = {data, tables, block_stride, static_cast<unsigned>(page_floats), static_cast<unsigned>(offset)};
  const int slice = threadIdx.x % kWarp / kWarpQuads, quad = threadIdx.x / kWarp * kWarpQuads + threadIdx.x % kWarpQuads;
  const int keys = KEY_SIZE % kSlices && slice >= KEY_SIZE % kSlices ? kKeys - 1 : kKeys;
  const unsigned place = (blockIdx.x * KEY_SIZE + slice) * kPanel + quad * kQuad, step = kSlices * kPanel;
  Quad state[kKeys];
  states.read(sources[blockIdx.y], place, step, keys, state);

  for (int first = start; first < end; first += kTileRows) {
    prepare_row(next, lane, rate, time_bias, tile[tile_row]);
    __syncthreads();
    next = fetch(first + kTileRows + tile_row);
    const int rows = min(end - first, kTileRows);
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      shares[row][slice][quad] = advance(tile[row], slice, quad, state);
      states.write(tile[row].copy, place, step, keys, state);
    }
    __syncthreads();  // the shares are complete, and the tile may be overwritten
    if (tile_row < rows && value < value_size) {
      float sums[2] = {};
      for (int i = 0; i < kSlices; ++i)
        for (int j = 0; j < 2; ++j) sums[j] += shares[tile_row][i][lane / 2].at[lane % 2 * 2 + j];
      Element* pair = out + (first + tile_row) * value_width + head * value_size + value;
      *reinterpret_cast<unsigned*>(pair) = narrow(sums[0]) | static_cast<unsigned>(narrow(sums[1])) << 16;
    }
  }
  states.write(targets[blockIdx.y], place, step, keys, state);
}
