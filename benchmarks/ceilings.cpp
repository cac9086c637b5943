// The machine's ceilings for inference: memory read bandwidth, and the multiply-add rates of fp32 and int8.
// It measures them again, and prints a line of JSON, for each line that it reads from standard input.
#include <sched.h>
#include <sys/mman.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint64_t __attribute__((vector_size(kVectorBytes)));

unsigned usable_cores() {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  return CPU_COUNT(&cores);
}

const unsigned kThreads = usable_cores();
volatile double sink;

template <class Work>
double best_seconds(Work work) {
  double best = 1e9;
  for (int repeat = 0; repeat < 5; ++repeat) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (unsigned t = 0; t < kThreads; ++t) threads.emplace_back(work, t);
    for (auto& thread : threads) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

constexpr size_t kBytes = size_t{1} << 30;

const Words* touched_memory() {
  auto* data = static_cast<Words*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(data, kBytes, MADV_HUGEPAGE);
  std::memset(data, 1, kBytes);
  return data;
}

double read_gb_s(const Words* data) {
  constexpr size_t kStreams = 4;
  const size_t run = kBytes / sizeof(Words) / kThreads / kStreams;
  return kBytes / 1e9 / best_seconds([&](unsigned t) {
    Words sum{};
    for (size_t i = 0; i < run; ++i)
      for (size_t s = 0; s < kStreams; ++s) sum += data[(t * kStreams + s) * run + i];
    sink = sum[0];
  });
}

double fma_gflop_s() {
  constexpr long kSteps = 20'000'000;
  constexpr int kChains = 12;
  const double flop = 2.0 * kSteps * kChains * (kVectorBytes / sizeof(float)) * kThreads;
  return flop / 1e9 / best_seconds([&](unsigned t) {
    const Floats scale = Floats{} + 0.5f, shift = Floats{} + float(t + 1);
    Floats chain[kChains];
    for (int c = 0; c < kChains; ++c) chain[c] = Floats{} + float(c);
    for (long i = 0; i < kSteps; ++i)
#pragma GCC unroll 12
      for (int c = 0; c < kChains; ++c) chain[c] = chain[c] * scale + shift;
    Floats total{};
    for (auto value : chain) total += value;
    sink = total[0];
  });
}

// The peak rate of 8-bit multiply-adds, without the widening and scaling that a real kernel needs.
// Returns 0 on a CPU without AVX2.
double int8_gop_s() {
#ifdef __AVX2__
  constexpr long kSteps = 10'000'000;
  constexpr int kChains = 10;
  return 2.0 * kSteps * kChains * kVectorBytes * kThreads / 1e9 / best_seconds([&](unsigned t) {
    Words chain[kChains] = {}, bytes = Words{} + (t + 1);
    for (long i = 0; i < kSteps; ++i)
#pragma GCC unroll 10
      for (int c = 0; c < kChains; ++c) {
        asm volatile("" : "+v"(bytes));  // keeps the compiler from hoisting the product out of the loop
#if defined(__AVX512VNNI__)
        chain[c] = Words(_mm512_dpbusd_epi32(__m512i(chain[c]), __m512i(bytes), __m512i(bytes)));
#elif defined(__AVX512F__)
        chain[c] += Words(_mm512_maddubs_epi16(__m512i(bytes), __m512i(bytes)));
#elif defined(__AVXVNNI__)
        chain[c] = Words(_mm256_dpbusd_avx_epi32(__m256i(chain[c]), __m256i(bytes), __m256i(bytes)));
#else
        chain[c] += Words(_mm256_maddubs_epi16(__m256i(bytes), __m256i(bytes)));
#endif
      }
    Words total{};
    for (auto value : chain) total += value;
    sink = total[0];
  });
#else
  return 0;
#endif
}

int main() {
  const Words* data = touched_memory();
  for (char line[8]; std::fgets(line, sizeof line, stdin); std::fflush(stdout))
    std::printf("{\"read_gb_s\": %.1f, \"fma_gflop_s\": %.1f, \"int8_gop_s\": %.1f}\n", read_gb_s(data), fma_gflop_s(),
                int8_gop_s());
}
