// Persistent worker threads. They run one stage at a time, which is a parallel loop over units of work called tiles.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace asyncllm {

// Each thread starts on its own share of neighbouring tiles, so that it reads memory in sequence, and then steals from
// the other shares. A stage ends as soon as its tiles are done, so it never waits for a worker that claimed none
// because it was asleep or descheduled.
class ThreadPool {
public:
    using Work = void (*)(const void* context, int64_t tile, int64_t thread);

    explicit ThreadPool(int64_t threads);
    ~ThreadPool();

    int64_t size() const;
    // The caller works as thread 0.
    void run(int64_t tiles, Work work, const void* context);

private:
    // A wait spins briefly, then sleeps. `ready` must read sequentially consistent atomics, or a wake-up may be lost.
    class alignas(64) Signal {
    public:
        template <class Ready>
        void wait(Ready ready);
        void notify();

    private:
        std::atomic<int> sleepers_{0};
        std::mutex mutex_;
        std::condition_variable changed_;
    };

    // The low 32 bits are the share's next tile and the high 32 its end, so that one compare-and-swap claims a tile.
    struct alignas(64) Share {
        std::atomic<uint64_t> tiles{0};
    };

    void serve(int64_t thread);
    void claim_tiles(int64_t thread);
    void join();

    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    // These two need not be atomic. A worker reads them only while it has claimed a tile, so their stage can't end.
    alignas(64) Work work_ = nullptr;
    const void* context_ = nullptr;
    std::atomic<uint64_t> stage_{0};
    std::atomic<bool> stopping_{false};
    alignas(64) std::atomic<int64_t> unfinished_{0};
    Signal started_, finished_;
};

}  // namespace asyncllm
