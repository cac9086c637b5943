// How the recurrent kernels reach a layer's stretch of a paged state. `StatePool` in operands.py has the layout.
#pragma once
#include "common.cuh"

constexpr int kQuad = 4;

struct alignas(16) Quad {
  float at[kQuad];
};

// `table` says where a state's blocks are listed in `tables`. If it is kNone, reads give zeros and writes do nothing.
struct States {
  float* data;
  const int* tables;  // moved on by the pages that lie before the stretch, so that indices fit 32 bits
  i64 block_stride;
  unsigned page_floats;
  unsigned offset;  // of the stretch in its first page

  // Reads `count` quads that start `step` floats apart, and zeroes the rest.
  template <int kMost>
  __device__ void read(int table, unsigned first, unsigned step, int count, Quad (&quads)[kMost]) const {
#pragma unroll
    for (Quad& quad : quads) quad = {};
    pair_up(table, first, step, count, quads, [](const auto& paged, auto& own) { own = paged; });
  }

  template <int kMost>
  __device__ void write(int table, unsigned first, unsigned step, int count, Quad (&quads)[kMost]) const {
    pair_up(table, first, step, count, quads, [](auto& paged, const auto& own) { paged = own; });
  }

 private:
  __device__ float* find(int table, unsigned index) const {
    return data + tables[table + (offset + index) / page_floats] * block_stride + (offset + index) % page_floats;
  }

  // Nearly always the quads are aligned and in one page, so one lookup serves all. Otherwise each float has its own.
  template <int kMost, class Copy>
  __device__ void pair_up(int table, unsigned first, unsigned step, int count, Quad (&quads)[kMost], Copy copy) const {
    if (table == kNone || count <= 0) return;
    float* start = find(table, first);
    const bool in_one_page = (offset + first) % page_floats + (count - 1) * step + kQuad <= page_floats;
    if (in_one_page && is_aligned(start)) {
#pragma unroll
      for (int i = 0; i < kMost; ++i)
        if (i < count) copy(*reinterpret_cast<Quad*>(start + i * step), quads[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kMost * kQuad; ++i)
      if (i / kQuad < count) copy(*find(table, first + i / kQuad * step + i % kQuad), quads[i / kQuad].at[i % kQuad]);
  }
};
