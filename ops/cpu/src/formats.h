// The ops on a weight matrix. Each passes its work to the kernels of the matrix's format.
#pragma once

#include "int8.h"
#include "packed_table.h"
#include "plain.h"

namespace asyncllm::ASYNCLLM_ISA {

struct FormatKernels {
    void (*pack)(const Pack&, const Step&);
    void (*embed)(const Embed&, const Step&);
    void (*linear)(const Linear&, const Step&);
};

template <class T>
FormatKernels kernels_of(const Matrix& matrix, const Step& step) {
    switch (matrix.format) {
        case Format::plain: return {pack_plain<T>, embed_plain<T>, linear_plain<T>};
        case Format::int8: return {pack_int8<T>, embed_int8, step.byte_kernels->linear_int8};
        case Format::packed: return {nullptr, embed_packed, step.byte_kernels->linear_packed};  // `repack` fills it
    }
    __builtin_unreachable();
}

template <class T>
void pack(const Pack& op, const Step& step) {
    kernels_of<T>(op.matrix, step).pack(op, step);
}

template <class T>
void embed(const Embed& op, const Step& step) {
    kernels_of<T>(op.table, step).embed(op, step);
}

template <class T>
void linear(Linear op, const Step& step) {
    op.out += op.first_column;  // so that the formats' kernels can write from column 0
    kernels_of<T>(op.matrix, step).linear(op, step);
}

}  // namespace asyncllm::ASYNCLLM_ISA
