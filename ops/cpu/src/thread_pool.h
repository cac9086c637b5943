// Persistent workers that run one stage of tiles at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace asyncllm {

// Each thread starts on its own run of neighbouring tiles, which keeps its memory stream sequential, then helps with
// the others'. A stage ends when its tiles are done, so nobody waits for a worker that is asleep or displaced.
class ThreadPool {
public:
    using Work = void (*)(const void* context, int64_t tile, int64_t thread);

    explicit ThreadPool(int64_t threads);
    ~ThreadPool();

    int64_t size() const;
    // The caller works as thread 0.
    void run(int64_t tiles, Work work, const void* context);

private:
    // Waiting spins briefly, then sleeps. What `ready` reads must be sequentially consistent.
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

    // The next tile in the low half and the end in the high half, so that a claim is one exchange.
    struct alignas(64) Share {
        std::atomic<uint64_t> tiles{0};
    };

    void serve(int64_t thread);
    void claim_tiles(int64_t thread);
    void join();

    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    // A worker reads these only after a claim, which keeps their stage from ending.
    alignas(64) Work work_ = nullptr;
    const void* context_ = nullptr;
    std::atomic<uint64_t> stage_{0};
    std::atomic<bool> stopping_{false};
    alignas(64) std::atomic<int64_t> unfinished_{0};
    Signal started_, finished_;
};

}  // namespace asyncllm
