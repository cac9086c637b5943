// The vector type of the instruction set being compiled, and the arithmetic that is written once over it.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>

#include ASYNCLLM_VEC_HEADER

namespace asyncllm::ASYNCLLM_ISA {

constexpr int64_t kLineBytes = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr double kLog2E = 1.4426950408889634;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The address may lie outside any object, so it is computed as an integer.
ALWAYS_INLINE void prefetch(const void* base, int64_t bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
    asm volatile("");  // without this, GCC drops a lambda that only prefetches, as having no effect
}

// A line that another core has read must be taken from it before it can be written, which a plain prefetch does not do.
ALWAYS_INLINE void prefetch_for_writing(const void* base, int64_t bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 1);
    asm volatile("");
}

ALWAYS_INLINE void store(Bfloat16* to, Vec v) {
    float lanes[kLanes];
    store(lanes, v);
    for (int i = 0; i < kLanes; ++i) narrow(lanes[i], to[i]);
}

template <class T>
NEVER_INLINE void widen_tail(const T* from, int64_t count, float filler, float* lanes) {
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = i < count ? widen(from[i]) : filler;
}

// This load and the store below touch only `count` elements of memory, or 16 if `count` is larger.
template <class T>
ALWAYS_INLINE Vec load(const T* from, int64_t count, float filler = 0) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
    float lanes[kLanes];
    widen_tail(from, count, filler, lanes);
    return load(lanes);
}

ALWAYS_INLINE void store(float* to, int64_t count, Vec v) {
    if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
    float lanes[kLanes];
    store(lanes, v);
    std::memcpy(to, lanes, count * sizeof(float));
}

ALWAYS_INLINE Vec magnitude(Vec v) { return max(v, broadcast(0) - v); }

template <class Combine>
ALWAYS_INLINE float fold(Vec v, Combine combine) {
    v = combine(v, swapped<8>(v));
    v = combine(v, swapped<4>(v));
    v = combine(v, swapped<2>(v));
    return first_lane(combine(v, swapped<1>(v)));
}

ALWAYS_INLINE float sum_of(Vec v) {
    return fold(v, [](Vec a, Vec b) { return a + b; });
}

ALWAYS_INLINE float max_of(Vec v) {
    return fold(v, [](Vec a, Vec b) { return max(a, b); });
}

// One stage of a Walsh-Hadamard transform: each pair of lanes becomes its sum and its difference.
template <int Apart>
ALWAYS_INLINE Vec butterfly(Vec v) {
    float signs[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) signs[i] = i & Apart ? -1 : 1;
    return fma(v, load(signs), swapped<Apart>(v));
}

// `terms` are those of a polynomial for 2^x, fitted for the least relative error from -1/2 to 1/2.
template <int Count>
ALWAYS_INLINE Vec exp2_by(Vec x, const float (&terms)[Count]) {
    // Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
    const Vec rounder = broadcast(0x1.8p23f + 127);
    x = max(broadcast(-127), x);
    const Vec rounded = x + rounder, fraction = x - (rounded - rounder);
    Vec series = broadcast(terms[Count - 1]);
    UNROLLED for (int power = Count - 2; power >= 0; --power) series = fma(series, fraction, broadcast(terms[power]));
    return series * low_bits_as_exponent(rounded);
}

// 2^x for x up to 128, with a relative error within 3e-7. It is exactly 1 at 0, 0 from -127 down, and NaN for NaN.
ALWAYS_INLINE Vec exp2(Vec x) {
    return exp2_by(x, {1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f});
}

// The same within 1.1e-4.
ALWAYS_INLINE Vec rough_exp2(Vec x) { return exp2_by(x, {1, 0.69328297f, 0.242211375f, 0.055008959f}); }

// cap * tanh(x / cap)
ALWAYS_INLINE Vec soft_capped(Vec x, float cap) {
    const Vec growth = exp2(min(broadcast(64), x * broadcast(float(2 * kLog2E) / cap)));
    return broadcast(cap) - broadcast(2 * cap) / (growth + broadcast(1));
}

// The one inner loop of matmul and attention: sums[r][p] += x[r][k] * panel p's row k, for each k in order.
// A panel is a matrix of 16 columns, one for each lane. Lanes are never added to each other, so a sum has the same
// bits whatever the tile's shape.
template <int Rows, int Panels, class T, class FetchAhead>
ALWAYS_INLINE void multiply_add(Vec (&sums)[Rows][Panels], const float* x, int64_t x_stride, const T* panels,
                                int64_t panel_stride, int64_t depth, FetchAhead fetch_ahead) {
    // The compiler does the unrolling, because GCC 12 spills the sums to memory if the loop is unrolled by hand.
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k) {
        fetch_ahead(k);
        UNROLLED for (int p = 0; p < Panels; ++p) {
            const Vec weights = load(panels + p * panel_stride + k * kLanes);
            UNROLLED for (int r = 0; r < Rows; ++r)
                sums[r][p] = fma(broadcast(x[r * x_stride + k]), weights, sums[r][p]);
        }
    }
}

// The same for panels that follow each other without a gap.
template <int Rows, int Panels, class T, class FetchAhead>
ALWAYS_INLINE void multiply_add(Vec (&sums)[Rows][Panels], const float* x, int64_t x_stride, const T* panels,
                                int64_t depth, FetchAhead fetch_ahead) {
    multiply_add(sums, x, x_stride, panels, depth * kLanes, depth, fetch_ahead);
}

// Calls `use` with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Use>
ALWAYS_INLINE void with_constant(int64_t count, Use use) {
    if (count == Most) return use(std::integral_constant<int, Most>());
    if constexpr (Most > 1) with_constant<Most - 1>(count, use);
}

template <int MostRows, int MostPanels, class Use>
ALWAYS_INLINE void with_constants(int64_t rows, int64_t panels, Use use) {
    with_constant<MostRows>(rows, [&](auto tall) {
        with_constant<MostPanels>(panels, [&](auto wide) { use(tall, wide); });
    });
}

// Transposes `rows` by `columns` elements, each at most 16. Strides are in bytes.
template <int Size>
ALWAYS_INLINE void transpose(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t rows,
                             int64_t columns) {
    if (rows == kLanes && columns == kLanes) return transpose<Size>(from, from_stride, to, to_stride);
    transpose_by_element<Size>(from, from_stride, to, to_stride, rows, columns);
}

}  // namespace asyncllm::ASYNCLLM_ISA
