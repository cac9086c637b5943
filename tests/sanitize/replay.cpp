// `replay DUMP [ISA [alone]]` replays native calls on that instruction set, or else on each that this CPU has.
// `alone` is for a machine without threads. dump.py describes the format.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>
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

// Equal bits, or both NaN: greater than infinity in magnitude.
template <class Bits>
bool same_but_for_nans(const char* a, const char* b, int64_t bytes, Bits infinity) {
    for (int64_t at = 0; at + int64_t(sizeof(Bits)) <= bytes; at += sizeof(Bits)) {
        Bits x, y;
        std::memcpy(&x, a + at, sizeof x);
        std::memcpy(&y, b + at, sizeof y);
        if (x != y && !(Bits(x << 1) >> 1 > infinity && Bits(y << 1) >> 1 > infinity)) return false;
    }
    return true;
}

bool same(const char* a, const char* b, int64_t bytes, Dtype any_nan) {
    if (std::memcmp(a, b, bytes) == 0) return true;
    switch (any_nan) {
        case Dtype::float32: return same_but_for_nans<uint32_t>(a, b, bytes, 0x7F800000);
        case Dtype::bfloat16: return same_but_for_nans<uint16_t>(a, b, bytes, 0x7F80);
        case Dtype::float16: return same_but_for_nans<uint16_t>(a, b, bytes, 0x7C00);
        default: return false;
    }
}

struct Call {
    int64_t beside, rows, sequences, logit_rows;
    std::vector<Op> ops;
};

class Replay {
public:
    Replay(const char* path, int64_t isa, bool alone) : file_(path, std::ios::binary), isa_(isa) {
        if (word() != sizeof(Op)) fail(kBadDump, "the dump is from another version of the library");
        const int64_t threads = word();
        pool_ = alone ? nullptr : asyncllm_start_threads(threads);
        if (!pool_ && !alone) fail(kBadDump, "can't start the threads");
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
        if (!call.ops.empty()) last_kind_ = call.ops.back().kind;
        calls_.push_back(std::move(call));
    }

    void run() {
        const auto run_on = [this](const Call* call, ThreadPool* pool) {
            asyncllm_run(isa_, pool, call->ops.data(), call->ops.size(), call->rows, call->sequences, call->logit_rows,
                         nullptr);
        };
        std::vector<std::thread> beside;
        for (const Call& call : calls_)
            if (call.beside && pool_) beside.emplace_back(run_on, &call, nullptr);
        for (const Call& call : calls_)
            if (!call.beside || !pool_) run_on(&call, pool_);
        for (std::thread& thread : beside) thread.join();
        calls_.clear();
    }

    void check(const Region& region) {
        const Dtype any_nan = Dtype(word());
        std::vector<char> expected(region.size);
        read(expected.data(), region.size);
        if (!same(expected.data(), region.data, region.size, any_nan)) {
            std::fprintf(stderr, "%s, region %td, after %ld ops, the last of kind %d: ", asyncllm_isa(isa_),
                         &region - regions_.data(), ops_run_, int(last_kind_));
            fail(kDiffers, "a result differs from the dump's (if the kernels have changed, reinstall asyncllm)");
        }
        ++checks_;
    }

    std::ifstream file_;
    const int64_t isa_;
    ThreadPool* pool_;
    std::vector<Region> regions_;
    std::vector<Call> calls_;
    Kind last_kind_{};
    long ops_run_ = 0, checks_ = 0;
};

}  // namespace
}  // namespace asyncllm

int main(int count, char** arguments) {
    using namespace asyncllm;
    if (count < 2) fail(kBadDump, "usage: replay DUMP [ISA [alone]]");
    std::vector<std::string> names;
    while (const char* name = asyncllm_isa(names.size())) names.push_back(name);
    std::printf("this CPU has");
    for (const std::string& name : names) std::printf(" %s", name.c_str());
    std::printf("\n");
    std::fflush(stdout);
    if (count > 2 && !std::count(names.begin(), names.end(), arguments[2])) fail(kBadDump, "no such instruction set");
    for (size_t isa = 0; isa < names.size(); ++isa)
        if (count == 2 || names[isa] == arguments[2]) Replay(arguments[1], isa, count > 3).play();
}
