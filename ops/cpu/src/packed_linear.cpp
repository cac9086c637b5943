// Sends a product with quantized weights to the kernel for its kind of codes. It is one of the byte kernels, and has a
// file of its own because it takes long to compile.
#include "packed_linear.h"

namespace asyncllm::ASYNCLLM_ISA {

template <class TheCodes>
void multiply_packed(const Linear& op, const Step& step) {
    if (op.matrix.encoding.group_inputs == 16) return PackedProduct<TheCodes, 16>(op, step).run();
    PackedProduct<TheCodes, 32>(op, step).run();
}

// `input_group` in ops/formats/packed.py chooses the size of a group, and knows which sizes each kind of code has here.
void linear_packed(const Linear& op, const Step& step) {
    switch (op.matrix.encoding.codes) {
        case Codes::nl4: return PackedProduct<Nl4Codes, 32>(op, step).run();
        case Codes::fp4: return multiply_packed<Fp4Codes>(op, step);
        case Codes::fp8: return PackedProduct<Fp8Codes, 32>(op, step).run();
        case Codes::integer: break;
    }
    switch (op.matrix.encoding.code_bits) {
        case 2: return PackedProduct<IntegerCodes<2, 0>, 16>(op, step).run();
        case 3: return PackedProduct<IntegerCodes<3>, 16>(op, step).run();
        case 4:  // these sums fit without centring, so it is only worth its addition if it saves the offsets
            if (needs_offsets(op.matrix.encoding, 8)) return multiply_packed<IntegerCodes<4, 0>>(op, step);
            return multiply_packed<IntegerCodes<4>>(op, step);
        case 5: return PackedProduct<IntegerCodes<5>, 32>(op, step).run();
        case 6: return PackedProduct<IntegerCodes<6>, 16>(op, step).run();
        default: return multiply_packed<IntegerCodes<8>>(op, step);
    }
}

}  // namespace asyncllm::ASYNCLLM_ISA
