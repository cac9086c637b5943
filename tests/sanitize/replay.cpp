// Replays a dump of native calls on every instruction set that this CPU has. dump.py describes the format.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <thread>
#include <vector>

#include "abi.h"

namespace asyncllm {
namespace {

enum Command : int64_t { kRegion, kWrite, kCall, kRun, kCheck, kEnd };
enum ExitCode { kBadDump = 2, kDiffers = 3 };

[[noreturn]] void fail(ExitCode code, const char* message) {
    std::fprintf(stderr, "%s\n", message);
    std::_Exit(code);
}

// An allocation of its own that ends where the dumped one did, so that the first byte past it is poisoned.
struct Region {
    std::unique_ptr<void, void (*)(void*)> allocation{nullptr, std::free};
    char* data;
    int64_t size;

    Region(int64_t size, int64_t misalignment) : size(size) {
        void* memory;
        if (posix_memalign(&memory, 64, misalignment + size) != 0) fail(kBadDump, "out of memory");
        allocation.reset(memory);
        data = static_cast<char*>(memory) + misalignment;
        std::memset(data, 0xFF, size);  // NaN, for scratch
    }
};

struct Call {
    int64_t beside, rows, sequences, logit_rows;
    std::vector<Op> ops;
};

class Replay {
public:
    Replay(const char* path, int64_t isa) : file_(path, std::ios::binary), isa_(isa) {
        if (word() != sizeof(Op)) fail(kBadDump, "the dump is from another version of the library");
        pool_ = asyncllm_start_threads(word());
        if (!pool_) fail(kBadDump, "can't start the threads");
    }

    ~Replay() { asyncllm_join_threads(pool_); }

    void play() {
        for (int64_t command; (command = word()) != kEnd;) {
            switch (command) {
                case kRegion: add_region(); break;
                case kWrite: write(regions_.at(word())); break;
                case kCall: add_call(); break;
                case kRun: run(); break;
                case kCheck: check(regions_.at(word())); break;
                default: fail(kBadDump, "unknown command");
            }
        }
        std::printf("%s: %ld ops, %ld regions compared\n", asyncllm_isa(isa_), ops_run_, checks_);
    }

private:
    void read(void* to, int64_t bytes) {
        if (!file_.read(static_cast<char*>(to), bytes)) fail(kBadDump, "the dump is missing or cut short");
    }

    int64_t word() {
        int64_t value;
        read(&value, sizeof value);
        return value;
    }

    void add_region() {
        const int64_t size = word(), misalignment = word();
        regions_.emplace_back(size, misalignment);
    }

    void write(Region& region) { read(region.data, region.size); }

    void add_call() {
        Call call{word(), word(), word(), word(), std::vector<Op>(word())};
        read(call.ops.data(), call.ops.size() * sizeof(Op));
        for (int64_t pointers = word(); pointers > 0; --pointers) {
            const int64_t place = word(), region = word(), offset = word();
            const char* address = regions_.at(region).data + offset;
            std::memcpy(reinterpret_cast<char*>(call.ops.data()) + place, &address, sizeof address);
        }
        ops_run_ += call.ops.size();
        calls_.push_back(std::move(call));
    }

    void run() {
        const auto run_on = [this](const Call* call, ThreadPool* pool) {
            asyncllm_run(isa_, pool, call->ops.data(), call->ops.size(), call->rows, call->sequences, call->logit_rows,
                         nullptr);
        };
        std::vector<std::thread> beside;
        for (const Call& call : calls_)
            if (call.beside) beside.emplace_back(run_on, &call, nullptr);
        for (const Call& call : calls_)
            if (!call.beside) run_on(&call, pool_);
        for (std::thread& thread : beside) thread.join();
        calls_.clear();
    }

    void check(const Region& region) {
        std::vector<char> expected(region.size);
        read(expected.data(), region.size);
        if (std::memcmp(expected.data(), region.data, region.size) != 0) {
            std::fprintf(stderr, "%s, region %td, after %ld ops: ", asyncllm_isa(isa_), &region - regions_.data(),
                         ops_run_);
            fail(kDiffers, "a result differs from the dump's (if the kernels have changed, reinstall asyncllm)");
        }
        ++checks_;
    }

    std::ifstream file_;
    const int64_t isa_;
    ThreadPool* pool_;
    std::vector<Region> regions_;
    std::vector<Call> calls_;
    long ops_run_ = 0, checks_ = 0;
};

}  // namespace
}  // namespace asyncllm

int main(int count, char** arguments) {
    for (int dump = 1; dump < count; ++dump)
        for (int64_t isa = 0; asyncllm::asyncllm_isa(isa); ++isa) asyncllm::Replay(arguments[dump], isa).play();
    return count > 1 ? 0 : asyncllm::kBadDump;
}
