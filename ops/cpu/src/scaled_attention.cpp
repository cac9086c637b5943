// Attention over 8-bit KV. Like packed_linear.cpp, this is also compiled for the instruction sets that only add dot
// products of bytes.
#include "attention.h"
#include "scaled_segment.h"

namespace asyncllm::ASYNCLLM_ISA {

void scaled_attention(const Attention& op, const Step& step) { PagedAttention<ScaledMethod>(op, step).run(); }

}  // namespace asyncllm::ASYNCLLM_ISA
