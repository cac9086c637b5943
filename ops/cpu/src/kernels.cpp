// Compiled once for each instruction set, into a namespace of that name.
#include "attention.h"
#include "int8.h"
#include "lora.h"
#include "matrix.h"
#include "rowwise.h"
#include "sampling.h"

namespace asyncllm {
namespace ASYNCLLM_ISA {

template <class T>
void run_as(const Op& op, const Step& step) {
    switch (op.kind) {
        case Kind::pack: return pack<T>(op.pack, step);
        case Kind::embed: return embed<T>(op.embed, step);
        case Kind::add_norm: return add_norm(op.add_norm, step);
        case Kind::linear: return linear<T>(op.linear, step);
        case Kind::rope_write_kv: return rope_write_kv<T>(op.rope_write_kv, step);
        case Kind::attention: return Attender<T>(op.attention, step).run();
        case Kind::activate: return activate(op.activate, step);
        case Kind::keep_rows: return keep_rows(op.keep_rows, step);
        case Kind::lora_shrink: return lora_shrink<T>(op.lora_shrink, step);
        case Kind::lora_lookup: return lora_lookup<T>(op.lora_lookup, step);
        case Kind::lora_expand: return lora_expand<T>(op.lora_expand, step);
        case Kind::log_softmax: return log_softmax(op.log_softmax, step);
        case Kind::draw: return draw(op.draw, step);
        case Kind::copy_kv: return copy_kv<T>(op.copy_kv, step);
        case Kind::head_norm: return head_norm(op.head_norm, step);
        case Kind::soft_cap: return soft_cap(op.soft_cap, step);
        case Kind::pack_int8: return pack_int8<T>(op.pack, step);
        case Kind::embed_int8: return embed_int8(op.embed, step);
        case Kind::linear_int8: return linear_int8(op.linear_int8, step);
    }
}

void run(const Op& op, const Step& step) {
    switch (op.dtype) {
        case Dtype::float32: return run_as<float>(op, step);
        case Dtype::bfloat16: return run_as<Bfloat16>(op, step);
        case Dtype::float16: return run_as<Float16>(op, step);
    }
}

}  // namespace ASYNCLLM_ISA

extern const Kernels ASYNCLLM_KERNELS{ASYNCLLM_ISA::run, ASYNCLLM_ISA::attention_scratch};

}  // namespace asyncllm
