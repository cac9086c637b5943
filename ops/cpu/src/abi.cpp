// The exported functions. They choose an instruction set at run time, and hand each op to its kernels.
#include "abi.h"

#ifdef ASYNCLLM_HAS_AVX2
#include <cpuid.h>
#endif
#if defined(ASYNCLLM_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <chrono>
#include <exception>
#include <vector>

#include "thread_pool.h"

namespace asyncllm {

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;
namespace avx512_vnni { extern const ByteKernels byte_kernels; }
namespace avx512 { extern const ByteKernels byte_kernels; }
namespace avx2 { extern const ByteKernels byte_kernels; }
namespace neon_dot { extern const ByteKernels byte_kernels; }
namespace neon { extern const ByteKernels byte_kernels; }
namespace portable { extern const ByteKernels byte_kernels; }

namespace {

struct Isa {
    const char* name;
    const Kernels* kernels;
    const ByteKernels* byte_kernels;
    bool (*is_supported)();
};

#ifdef ASYNCLLM_HAS_AVX2
bool has_avx2() {
    unsigned eax, ebx, ecx, edx;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

#ifdef ASYNCLLM_HAS_AVX512
bool has_avx512() { return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }

bool has_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
#endif

// Zen 3 reads faster from two runs, but Zen 5 a fifth faster from one. AVX-512 tells the newer cores from the older.
int64_t weight_streams() {
#ifdef ASYNCLLM_HAS_AVX512
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f")) return 1;
#endif
    return 2;
}

#ifdef ASYNCLLM_HAS_NEON
bool has_dot_products() {
#ifdef __linux__
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return true;  // every Apple processor for a Mac has them
#endif
}
#endif

// The fastest instruction set comes first.
const Isa kIsas[] = {
#ifdef ASYNCLLM_HAS_AVX512
    {"avx512_vnni", &avx512_kernels, &avx512_vnni::byte_kernels, has_vnni},
    {"avx512", &avx512_kernels, &avx512::byte_kernels, has_avx512},
#endif
#ifdef ASYNCLLM_HAS_NEON
    {"neon_dot", &neon_kernels, &neon_dot::byte_kernels, has_dot_products},
    {"neon", &neon_kernels, &neon::byte_kernels, [] { return true; }},
#endif
#ifdef ASYNCLLM_HAS_AVX2
    {"avx2", &avx2_kernels, &avx2::byte_kernels, has_avx2},
#endif
    {"portable", &portable_kernels, &portable::byte_kernels, [] { return true; }},
};

const Isa* supported_isa(int64_t index) {
    static const auto supported = [] {
        std::vector<const Isa*> found;
        for (const Isa& isa : kIsas)
            if (isa.is_supported()) found.push_back(&isa);
        return found;
    }();
    return index < int64_t(supported.size()) ? supported[index] : nullptr;
}

}  // namespace

const char* asyncllm_abi() { return ASYNCLLM_SOURCE_DIGEST; }

const char* asyncllm_isa(int64_t index) {
    const Isa* isa = supported_isa(index);
    return isa ? isa->name : nullptr;
}

int64_t asyncllm_attention_scratch(int64_t isa, int64_t queries, int64_t context, int64_t head_size, int64_t threads) {
    return supported_isa(isa)->kernels->attention_scratch(queries, context, head_size, threads);
}

ThreadPool* asyncllm_start_threads(int64_t threads) {
    try {
        return new ThreadPool(threads);
    } catch (const std::exception&) {
        return nullptr;
    }
}

void asyncllm_join_threads(ThreadPool* pool) { delete pool; }

void asyncllm_run(int64_t isa, ThreadPool* pool, const Op* ops, int64_t count, int64_t rows, int64_t sequences,
                  int64_t logit_rows, int64_t pooled_rows, double* seconds) {
    using Clock = std::chrono::steady_clock;
    const Isa& chosen = *supported_isa(isa);
    const int64_t streams = weight_streams(), row_counts[] = {rows, logit_rows, logit_rows - pooled_rows};
    for (const Op* op = ops; op != ops + count; ++op) {
        const int64_t own_rows = row_counts[int(op->header.row_count)];
        const Step step{pool, own_rows * op->header.row_factor, sequences, chosen.byte_kernels, streams};
        const auto began = seconds ? Clock::now() : Clock::time_point();
        if (step.rows > 0) chosen.kernels->run(*op, step);
        if (seconds) seconds[op - ops] += std::chrono::duration<double>(Clock::now() - began).count();
    }
}

}  // namespace asyncllm
