#include "thread_pool.h"

#include <chrono>

namespace asyncllm {
namespace {

// How long a thread spins before it sleeps. This is longer than the gaps within a step, but short enough to leave the
// core to the event loop between steps.
constexpr std::chrono::microseconds kSpin{100};

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(Ready ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    do {
        for (int spin = 0; spin < 32; ++spin) {
            if (ready()) return;
            relax();
        }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
}

void ThreadPool::Signal::notify() {
    if (sleepers_ == 0) return;
    // A waiter holds the mutex from when it counts itself until it sleeps. Taking the mutex here makes sure that it is
    // asleep, so it can't miss the notification.
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
}

ThreadPool::ThreadPool(int64_t threads) : shares_(threads) {
    try {
        for (int64_t thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
    } catch (...) {
        join();
        throw;
    }
}

ThreadPool::~ThreadPool() { join(); }

int64_t ThreadPool::size() const { return shares_.size(); }

void ThreadPool::run(int64_t tiles, Work work, const void* context) {
    work_ = work;
    context_ = context;
    unfinished_.store(tiles, std::memory_order_relaxed);
    for (int64_t thread = 0; thread < size(); ++thread) {
        const uint64_t first = tiles * thread / size(), end = tiles * (thread + 1) / size();
        shares_[thread].tiles.store(end << 32 | first, std::memory_order_release);
    }
    ++stage_;
    started_.notify();
    claim_tiles(0);
    finished_.wait([&] { return unfinished_ == 0; });
}

void ThreadPool::serve(int64_t thread) {
    for (uint64_t seen = 0;;) {
        started_.wait([&] { return stage_ != seen || stopping_; });
        if (stopping_) return;
        seen = stage_;
        claim_tiles(thread);
    }
}

void ThreadPool::claim_tiles(int64_t thread) {
    int64_t done = 0;
    for (int64_t turn = 0; turn < size(); ++turn) {
        std::atomic<uint64_t>& share = shares_[(thread + turn) % size()].tiles;
        for (uint64_t tiles = share.load(std::memory_order_relaxed); uint32_t(tiles) < tiles >> 32;) {
            if (!share.compare_exchange_weak(tiles, tiles + 1, std::memory_order_acquire)) continue;
            work_(context_, uint32_t(tiles++), thread);
            ++done;
        }
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

void ThreadPool::join() {
    stopping_ = true;
    started_.notify();
    for (std::thread& worker : workers_) worker.join();
}

}  // namespace asyncllm
