// The short causal convolution, compiled for a number of TAPS and for whether it is GATED.
//
// A thread takes one pack of channels through a tile of one sequence's rows, with the last inputs in registers. Only a
// sequence's first tile reads its state: the others find those inputs in `x`, so they all run side by side. They may
// overwrite the state that the first tile reads, and so they are a second launch.
#include "states.cuh"

constexpr int kTileRows = 8;  // CONV_TILE_ROWS in recurrent.py
constexpr int kThreads = 128;  // CONV_THREADS
static_assert(TAPS - 1 <= kTileRows, "a later tile's history must be in its own sequence's rows");

struct Row {
  Pack parts[GATED ? 3 : 1];  // b, c and x, or x alone

  __device__ float input(int j) const {
    return GATED ? __fmul_rn(widen(parts[0]).at[j], widen(parts[2 * GATED]).at[j]) : widen(parts[0]).at[j];
  }

  __device__ float output(int j, float sum) const { return sum * (GATED ? widen(parts[GATED]).at[j] : sigmoid(sum)); }
};

// The last sequence that starts at or before `row`.
__device__ inline int sequence_of(int row, const int* row_starts, int sequences) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (row_starts[middle] <= row) low = middle;
    else high = middle;
  }
  return low;
}

// For the first tiles, `blockIdx.x` is a sequence. For the `later` ones it is a run of kTileRows of the step's rows.
// At most one such tile starts in that run, and it belongs to the same sequence as the run's first row.
extern "C" __global__ void __launch_bounds__(kThreads)
    short_conv(float* data, const int* tables, i64 block_stride, i64 page_floats, i64 offset, const int* row_starts,
               const int* sources, const int* targets, const int* copies, const Element* x, const Floats* weights,
               const Floats* bias, Pack* out, i64 width, i64 packs, i64 sequences, i64 later) {
  wait_for_previous_kernel();
  const int sequence = later ? sequence_of(blockIdx.x * kTileRows, row_starts, sequences) : blockIdx.x;
  const int start = row_starts[sequence], end = row_starts[sequence + 1];
  const int first = start + (later ? divide_up(blockIdx.x * kTileRows - start, kTileRows) * kTileRows : 0);
  if (column() >= packs || first >= end || (later && first == start)) return;
  const int last = min(first + kTileRows, end) - 1;

  const States states = {data, tables, block_stride, static_cast<unsigned>(page_floats), static_cast<unsigned>(offset)};
  const auto place = [&](int tap) { return static_cast<unsigned>(tap * packs + column()) * kPack; };
  const auto fetch = [&](int row) {
    Row fetched;
#pragma unroll
    for (int part = 0; part <= 2 * GATED; ++part) fetched.parts[part] = load_pack(x + row * width + place(part));
    return fetched;
  };

  constexpr int kQuads = kPack / kQuad;
  Quad window[TAPS][kQuads];  // the last inputs, oldest first
  const auto set_input = [&](int tap, const Row& row) {
#pragma unroll
    for (int j = 0; j < kPack; ++j) window[tap][j / kQuad].at[j % kQuad] = row.input(j);
  };
  const auto save = [&](int table) {
#pragma unroll
    for (int tap = 0; tap + 1 < TAPS; ++tap) states.write(table, place(tap), kQuad, kQuads, window[tap]);
  };

  Row next = fetch(first);
  Floats factors[TAPS], shifts = {};
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) factors[tap] = weights[tap * packs + column()];
  if (bias) shifts = bias[column()];
#pragma unroll
  for (int tap = 0; tap + 1 < TAPS; ++tap) {
    if (later) set_input(tap, fetch(first - (TAPS - 1) + tap));
    else states.read(sources[sequence], place(tap), kQuad, kQuads, window[tap]);
  }

#pragma unroll 1
  for (int row = first; row <= last; ++row) {
    const Row own = next;
    const int copy = copies[row];
    if (row < last) next = fetch(row + 1);
    set_input(TAPS - 1, own);
    Floats sums = shifts;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        const float input = window[tap][j / kQuad].at[j % kQuad];
        sums.at[j] = fmaf(factors[tap].at[j], input, sums.at[j]);
        if (tap) window[tap - 1][j / kQuad].at[j % kQuad] = input;
      }
      sums.at[j] = own.output(j, sums.at[j]);
    }
    out[row * packs + column()] = narrow(sums);
    save(copy);
  }
  if (last == end - 1) save(targets[sequence]);
}
