// The few things that need inline PTX. NVRTC then needs no toolkit headers, and a host build only has to replace this.
#ifndef ASYNCLLM_PTX
#define ASYNCLLM_PTX

__device__ inline float widen_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Weights, activations and KV are 16-bit floats: bfloat16 if BFLOAT16 is 1, else float16.
__device__ inline float widen(unsigned short bits) {
#if BFLOAT16
  return __uint_as_float(static_cast<unsigned>(bits) << 16);
#else
  return widen_float16(bits);
#endif
}

__device__ inline unsigned short narrow(float value) {
  unsigned short bits;
#if BFLOAT16
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#endif
  return bits;
}

#if BFLOAT16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

// `a * b + c` on both 16-bit floats of each word.
__device__ inline unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Each of the four low nibbles of `selector` picks one of the eight bytes. Its top bit asks for that byte's sign.
__device__ inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  unsigned result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The warp adds the product of a 16x16 and a 16x8 matrix to `sums`. Lane `4 * g + t` holds four of the 16 inner
// elements, the same four for each t: in `top` of row g, in `bottom` of row g + 8, and in `right` of column g. Its sums
// are those of columns 2t and 2t + 1, first in row g and then in row g + 8.
__device__ inline void mma(const unsigned (&top)[2], const unsigned (&bottom)[2], const unsigned (&right)[2],
                           float (&sums)[4]) {
  asm volatile(  // every lane must run it, also one that does not use its sums
      "mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(right[0]), "r"(right[1]));
}

// Starts to copy 16 bytes to shared memory, or zeros if `source` is not `real`.
__device__ inline void start_copy(void* shared, const void* source, bool real) {
  const unsigned target = __cvta_generic_to_shared(shared), bytes = real ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}

// Waits for this thread's copies.
__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The warp asks for a run of memory to be brought to the L2 cache. Both arguments are multiples of 16.
__device__ inline void prefetch(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#else
  constexpr int kLine = 128;
  for (int done = threadIdx.x % 32 * kLine; done < bytes; done += 32 * kLine)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(first) + done));
#endif
}

// From Hopper on, a kernel may start while the previous one still runs (programmatic dependent launch). So every
// kernel must call this before it touches memory that earlier kernels use. It waits first, and only then lets the
// next kernel start: a decode step is about a tenth faster that way than in the opposite order.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif
