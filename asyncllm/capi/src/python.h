// The Python that the library runs in the caller's process.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace asyncllm {

// Python can't be found or started, or lacks the package.
struct StartupError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// What `dispatch` in bridge.py returns.
struct Answer {
    int status;
    uint64_t handle;
    std::string text;  // JSON, or the reason for a status other than ASYNCLLM_OK
};

// Starts Python, unless it is running. After a failure, a later call tries again.
void start_python();

// False before that, and in a forked child, which has none of Python's threads.
bool is_python_running();

// Calls `dispatch` in bridge.py, which ignores the arguments that `function` does not need.
Answer call_bridge(const char* function, uint64_t handle = 0, int64_t timeout_ms = 0, const char* route = "",
                   const char* json = "");

}  // namespace asyncllm
