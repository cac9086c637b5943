// Sends each op to its kernel. This file is compiled once for each instruction set, into a namespace of that name.
#include "attention.h"
#include "experts.h"
#include "formats.h"
#include "grouped_linear.h"
#include "lora.h"
#include "recurrent.h"
#include "rowwise.h"
#include "sampling.h"
#include "scaled_latents.h"

namespace asyncllm {
namespace ASYNCLLM_ISA {

template <class T>
void attention(const Attention& op, const Step& step) {
    if (op.cache.format == KvFormat::plain) return PagedAttention<FloatMethod<T>>(op, step).run();
    if (op.latent) return PagedAttention<ScaledLatentMethod>(op, step).run();
    step.byte_kernels->scaled_attention(op, step);
}

template <class T>
void rope_write_kv(const RopeWriteKv& op, const Step& step) {
    if (op.cache.format == KvFormat::plain) return rope_write_heads<T, write_plain<T>>(op, step);
    rope_write_heads<uint8_t, write_scaled>(op, step);
}

template <class T>
void copy_kv(const CopyKv& op, const Step& step) {
    op.cache.format == KvFormat::plain ? copy_plain_kv<T>(op, step) : copy_scaled_kv(op, step);
}

template <class T>
void run_as(const Op& op, const Step& step) {
#define ASYNCLLM_CASE(Struct, name) \
    case Kind::name: return name<T>(op.name, step);
    switch (op.header.kind) { ASYNCLLM_OPS(ASYNCLLM_CASE) }
}

void run(const Op& op, const Step& step) {
    switch (op.header.dtype) {
        case Dtype::float32: return run_as<float>(op, step);
        case Dtype::bfloat16: return run_as<Bfloat16>(op, step);
        case Dtype::float16: return run_as<Float16>(op, step);
    }
}

}  // namespace ASYNCLLM_ISA

extern const Kernels ASYNCLLM_KERNELS{ASYNCLLM_ISA::run, ASYNCLLM_ISA::attention_scratch};

}  // namespace asyncllm
