// Runs CUDA kernel source on the host. Each thread of a block is a fiber, which runs until it must wait for others:
// the most uneven schedule that a GPU may pick, so a missing barrier shows.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

// To ThreadSanitizer each fiber is a thread, ordered against its block's others by __syncthreads alone. Blocks share
// their __shared__ variables here, so they follow one another, and a race between two blocks does not show.
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define TSAN(call) __tsan_##call
#else
#define TSAN(call)
#endif
// What stands in for the hardware is no part of a kernel's memory accesses.
#define HARDWARE __attribute__((no_sanitize("thread")))
#define SWITCHES __attribute__((no_sanitize("thread", "address"), noipa))

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct Dim {
  unsigned x, y;
};
static thread_local Dim threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr size_t kStackBytes = 32 << 10;

struct Barrier {
  unsigned members = 0, arrived = 0, round = 0;
};

struct Copy {
  void* target;
  const void* source;
};

using Place = void* [5];  // where a fiber, or the scheduler, will go on

struct Fiber {
  Place place = {};
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool started = false, done = true;
  uint64_t offered;
  unsigned fragments[2][6];  // for two `mma`s in turn, so that each needs only one barrier
  unsigned copy_count;
  Copy copies[16];
  void* identity = nullptr;
};

struct Block {
  Place scheduler;
  std::vector<Fiber> fibers{1024};
  Barrier all, warps[32];
  std::function<void()> body;
  bool progressed;
  bool waited;  // whether any thread of this launch has waited for the previous kernel
  char began, ended, met[2];  // only their addresses matter
};
static thread_local Block block;

// `swapcontext` would do, but its system call takes most of a kernel's time.
SWITCHES inline void jump(Place& to) { __builtin_longjmp(to, 1); }

SWITCHES inline void switch_to(Place& to, Place& from, const ucontext_t* start = nullptr) {
  if (__builtin_setjmp(from)) return;
  if (start) setcontext(start);
  else jump(to);
}

HARDWARE inline void release_if_complete(Barrier& barrier) {
  block.progressed = true;
  if (barrier.arrived < barrier.members) return;
  barrier.arrived = 0;
  ++barrier.round;
}

HARDWARE inline void wait(Barrier& barrier) {
  const unsigned round = barrier.round;
  ++barrier.arrived;
  release_if_complete(barrier);
  while (barrier.round == round) switch_to(block.scheduler, block.fibers[threadIdx.x].place);
}

HARDWARE inline void run_thread() {
  TSAN(acquire(&block.began));
  block.body();
  TSAN(release(&block.ended));
  block.fibers[threadIdx.x].done = true;
  // A thread that has returned no longer holds up __syncthreads, but a full-mask shuffle without it is a fault.
  --block.all.members;
  release_if_complete(block.all);
}

// A fiber is started once, and then serves the same thread of every block.
HARDWARE inline void serve_blocks() {
  for (;;) {
    run_thread();
    switch_to(block.scheduler, block.fibers[threadIdx.x].place);
  }
}

HARDWARE inline void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, serve_blocks, 0);
  fiber.started = true;
  switch_to(fiber.place, block.scheduler, &context);
}

HARDWARE inline void resume(Fiber& fiber) {
#ifdef __SANITIZE_THREAD__
  void* scheduler = __tsan_get_current_fiber();
  if (!fiber.identity) fiber.identity = __tsan_create_fiber(0);
#endif
  TSAN(switch_to_fiber(fiber.identity, __tsan_switch_to_fiber_no_sync));
  if (fiber.started) switch_to(fiber.place, block.scheduler);
  else start(fiber);
  TSAN(switch_to_fiber(scheduler, __tsan_switch_to_fiber_no_sync));
}

// False on a deadlock.
HARDWARE inline bool run_block(unsigned threads) {
  block.all = {threads};
  for (Barrier& warp : block.warps) warp = {32};
  for (unsigned t = 0; t < threads; ++t) {
    Fiber& fiber = block.fibers[t];
    fiber.started &= fiber.done;  // one that a deadlock left waiting starts afresh
    fiber.done = false;
    fiber.copy_count = 0;
  }
  TSAN(release(&block.began));
  // Each warp runs as far as it can before the next one starts.
  while (block.all.members) {
    bool any = false;
    for (unsigned first = 0; first < threads; first += 32) {
      do {
        block.progressed = false;
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x)
          if (!block.fibers[threadIdx.x].done) resume(block.fibers[threadIdx.x]);
        any |= block.progressed;
      } while (block.progressed);
    }
    if (!any) return false;
  }
  TSAN(acquire(&block.ended));
  return true;
}

// Reads each argument by the kernel's own parameter type, as the driver does. Returns 0 on success.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), unsigned grid_x, unsigned grid_y, unsigned threads, void** arguments,
           const char* kinds) {
  const char expected[] = {(std::is_pointer_v<Parameters>               ? 'p'
                            : std::is_same_v<Parameters, float>     ? 'f'
                            : std::is_same_v<Parameters, long long> ? 'i'
                                                                    : '?')...,
                           0};
  if (std::strcmp(kinds, expected)) return 1;
  if (!grid_x || !grid_y || grid_y > 65535 || !threads || threads % 32 || threads > 1024) return 2;
  block.body = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(*static_cast<Parameters*>(arguments[I])...);
    }(std::index_sequence_for<Parameters...>());
  };
  block.waited = false;
  gridDim = {grid_x, grid_y};
  blockDim = {threads, 1};
  for (blockIdx.y = 0; blockIdx.y < grid_y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid_x; ++blockIdx.x)
      if (!run_block(threads)) return 3;
  return block.waited ? 0 : 4;
}

}  // namespace shim

#define EXPORT_KERNEL(name)                                                                                   \
  extern "C" int launch_##name(unsigned x, unsigned y, unsigned threads, void** arguments, const char* kinds) { \
    return shim::launch(name, x, y, threads, arguments, kinds);                                               \
  }

HARDWARE inline void __syncthreads() {
  // Two in turn, or a thread that has run on to the next barrier would be ordered before one still leaving this.
  [[maybe_unused]] char* meeting = &shim::block.met[shim::block.all.round % 2];
  TSAN(release(meeting));
  shim::wait(shim::block.all);
  TSAN(acquire(meeting));
}

template <class T>
HARDWARE T __shfl_xor_sync(unsigned, T value, int distance) {
  std::memcpy(&shim::block.fibers[threadIdx.x].offered, &value, sizeof value);
  shim::wait(shim::block.warps[threadIdx.x / 32]);
  std::memcpy(&value, &shim::block.fibers[threadIdx.x ^ distance].offered, sizeof value);
  shim::wait(shim::block.warps[threadIdx.x / 32]);
  return value;
}

using std::min;
inline unsigned atomicAdd(unsigned* sum, unsigned amount) { return __atomic_fetch_add(sum, amount, __ATOMIC_RELAXED); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t{a} * b >> 64; }

// In place of ptx.cuh.
#define ASYNCLLM_PTX
HARDWARE inline void wait_for_previous_kernel() { shim::block.waited = true; }
inline float widen_float16(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
#if BFLOAT16
inline float widen(unsigned short bits) { return __uint_as_float(unsigned{bits} << 16); }
inline unsigned short narrow(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
inline float widen(unsigned short bits) { return widen_float16(bits); }
inline unsigned short narrow(float value) { return std::bit_cast<unsigned short>(static_cast<_Float16>(value)); }
#endif

inline unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  const auto one = [&](int shift) { return narrow(std::fma(widen(a >> shift), widen(b >> shift), widen(c >> shift))); };
  return one(0) | unsigned{one(16)} << 16;
}

inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const unsigned byte = (uint64_t{high} << 32 | low) >> 8 * (selector & 7) & 0xFF;
    result |= (selector & 8 ? byte / 128 * 0xFF : byte) << 8 * i;
  }
  return result;
}

namespace shim {

HARDWARE inline void mma(const unsigned* top, const unsigned* bottom, const unsigned* right, double* products) {
  Barrier& warp = block.warps[threadIdx.x / 32];
  const unsigned turn = warp.round % 2, lane = threadIdx.x % 32;
  Fiber* lanes = &block.fibers[threadIdx.x - lane];
  const unsigned* operands[] = {top, bottom, right};
  for (int i = 0; i < 6; ++i) lanes[lane].fragments[turn][i] = operands[i / 2][i % 2];
  wait(warp);
  for (int sum = 0; sum < 4; ++sum) {
    products[sum] = 0;
    for (int t = 0; t < 4; ++t) {
      const unsigned* row = lanes[lane / 4 * 4 + t].fragments[turn] + sum / 2 * 2;
      const unsigned* column = lanes[(lane % 4 * 2 + sum % 2) * 4 + t].fragments[turn] + 4;
      for (int i = 0; i < 4; ++i) {
        const double weight = widen(row[i / 2] >> i % 2 * 16);
        products[sum] += weight * widen(column[i / 2] >> i % 2 * 16);
      }
    }
  }
}

HARDWARE inline void push_copy(void* target, const void* source) {
  Fiber& fiber = block.fibers[threadIdx.x];
  if (fiber.copy_count == std::size(fiber.copies)) std::abort();
  fiber.copies[fiber.copy_count++] = {target, source};
}

HARDWARE inline Copy pop_copy() {
  Fiber& fiber = block.fibers[threadIdx.x];
  return fiber.copy_count ? fiber.copies[--fiber.copy_count] : Copy{};
}

struct alignas(16) Chunk {
  uint64_t halves[2];
};

}  // namespace shim

inline void mma(const unsigned (&top)[2], const unsigned (&bottom)[2], const unsigned (&right)[2], float (&sums)[4]) {
  double products[4];
  shim::mma(top, bottom, right, products);
  for (int i = 0; i < 4; ++i) sums[i] += products[i];
}

// A copy spoils its target at once and arrives as late as it may, so that a read on either side of it shows.
inline void start_copy(void* shared, const void* source, bool real) {
  static const shim::Chunk zeros = {};
  *static_cast<shim::Chunk*>(shared) = {~0ull, ~0ull};
  shim::push_copy(shared, real ? source : &zeros);
}

inline void finish_copies() {
  for (shim::Copy copy = shim::pop_copy(); copy.target; copy = shim::pop_copy())
    *static_cast<shim::Chunk*>(copy.target) = *static_cast<const shim::Chunk*>(copy.source);
}

// Reads both ends, so that the sanitizers check their bounds and alignment.
inline void prefetch(const void* first, int bytes) {
  for (const char* end : {static_cast<const char*>(first), static_cast<const char*>(first) + bytes - 16})
    [[maybe_unused]] volatile uint64_t read = reinterpret_cast<const shim::Chunk*>(end)->halves[0];
}
