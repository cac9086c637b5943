// The few things that need inline PTX. NVRTC then needs no toolkit headers, and a host build only has to replace this.
#ifndef ASYNCLLM_PTX
#define ASYNCLLM_PTX

// Weights, activations and KV are 16-bit floats: bfloat16 if BFLOAT16 is 1, else float16.
__device__ inline float widen(unsigned short bits) {
#if BFLOAT16
  return __uint_as_float(static_cast<unsigned>(bits) << 16);
#else
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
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
