// `replay DUMP [ISA [alone [PEER]]]` replays native calls on that instruction set, or else on each that this CPU has.
// `alone` is for a machine without threads. With PEER, results must be that instruction set's here, and not the dump's.
// dump.py describes the format.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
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
    int64_t beside, rows, sequences, logit_rows, pooled_rows;
    std::vector<Op> ops;
};

class Replay {
public:
    Replay(const char* path, int64_t isa, bool alone, std::optional<int64_t> peer)
        : file_(path, std::ios::binary), isa_(isa), peer_(peer) {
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
                case kCheck: check(word()); break;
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
        Call call{word(), word(), word(), word(), word(), std::vector<Op>(word())};
        read(call.ops.data(), call.ops.size() * sizeof(Op));
        for (int64_t pointers = word(); pointers > 0; --pointers) {
            const int64_t place = word(), region = word(), offset = word();
            if (peer_) touched_[region].assign(regions_.at(region).data, regions_.at(region).size);
            const char* address = regions_.at(region).data + offset;
            std::memcpy(reinterpret_cast<char*>(call.ops.data()) + place, &address, sizeof address);
        }
        ops_run_ += call.ops.size();
        if (!call.ops.empty()) last_kind_ = call.ops.back().header.kind;
        calls_.push_back(std::move(call));
    }

    void run() {
        if (peer_) {
            run_calls(*peer_);
            for (auto& [index, before] : touched_) std::swap_ranges(before.begin(), before.end(), regions_[index].data);
            by_peer_ = std::exchange(touched_, {});
        }
        run_calls(isa_);
        calls_.clear();
    }

    void run_calls(int64_t isa) {
        const auto run_on = [isa](const Call* call, ThreadPool* pool) {
            asyncllm_run(isa, pool, call->ops.data(), call->ops.size(), call->rows, call->sequences, call->logit_rows,
                         call->pooled_rows, nullptr);
        };
        std::vector<std::thread> beside;
        for (const Call& call : calls_)
            if (call.beside && pool_) beside.emplace_back(run_on, &call, nullptr);
        for (const Call& call : calls_)
            if (!call.beside || !pool_) run_on(&call, pool_);
        for (std::thread& thread : beside) thread.join();
    }

    void check(int64_t index) {
        const Region& region = regions_.at(index);
        const Dtype any_nan = Dtype(word());
        std::vector<char> expected(region.size);
        read(expected.data(), region.size);
        if (!same(peer_ ? by_peer_.at(index).data() : expected.data(), region.data, region.size, any_nan)) {
            std::fprintf(stderr, "%s, region %ld, after %ld ops, the last of kind %d: ", asyncllm_isa(isa_),
                         long(index), ops_run_, int(last_kind_));
            fail(kDiffers, "a result differs");
        }
        ++checks_;
    }

    std::ifstream file_;
    const int64_t isa_;
    const std::optional<int64_t> peer_;
    std::map<int64_t, std::string> touched_, by_peer_;  // regions' contents: before a run, and after the peer's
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
    if (count < 2) fail(kBadDump, "usage: replay DUMP [ISA [alone [PEER]]]");
    std::vector<std::string> names;
    while (const char* name = asyncllm_isa(names.size())) names.push_back(name);
    std::printf("this CPU has");
    for (const std::string& name : names) std::printf(" %s", name.c_str());
    std::printf("\n");
    std::fflush(stdout);
    const auto index_of = [&](const char* name) -> int64_t {
        const auto found = std::find(names.begin(), names.end(), name);
        if (found == names.end()) fail(kBadDump, "no such instruction set");
        return found - names.begin();
    };
    const auto peer = count > 4 ? std::optional(index_of(arguments[4])) : std::nullopt;
    for (int64_t isa = 0; isa < int64_t(names.size()); ++isa)
        if (count == 2 || isa == index_of(arguments[2])) Replay(arguments[1], isa, count > 3, peer).play();
}
