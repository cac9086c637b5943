// Kernels that copy pages of recurrent state between the pool's blocks and a flat array.
#include "common.cuh"

// The grid is (pages, thread blocks that share a page).
template <bool kToFlat>
__device__ void copy_pages(float* pool, float* pages, const int* blocks, i64 block_stride, i64 page_floats) {
  wait_for_previous_kernel();
  float *paged = pool + blocks[blockIdx.x] * block_stride, *flat = pages + blockIdx.x * page_floats;
  const float* __restrict__ source = kToFlat ? paged : flat;
  float* __restrict__ target = kToFlat ? flat : paged;
#pragma unroll 4
  for (int i = column(); i < page_floats; i += gridDim.y * blockDim.x) target[i] = source[i];
}

extern "C" __global__ void gather_pages(float* pool, float* pages, const int* blocks, i64 stride, i64 page_floats) {
  copy_pages<true>(pool, pages, blocks, stride, page_floats);
}

extern "C" __global__ void scatter_pages(float* pool, float* pages, const int* blocks, i64 stride, i64 page_floats) {
  copy_pages<false>(pool, pages, blocks, stride, page_floats);
}
