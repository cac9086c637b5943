// The kernels that multiply bytes. Like packed_linear.cpp, this is compiled for more instruction sets than kernels.cpp:
// also for those that only add dot products of bytes.
#include "attention.h"
#include "int8_linear.h"
#include "scaled_segment.h"

namespace asyncllm::ASYNCLLM_ISA {

LinearKernel linear_packed;

void scaled_attention(const Attention& op, const Step& step) { PagedAttention<ScaledMethod>(op, step).run(); }

extern const ByteKernels byte_kernels{linear_int8, linear_packed, scaled_attention};

}  // namespace asyncllm::ASYNCLLM_ISA
