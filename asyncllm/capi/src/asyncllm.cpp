// The functions of asyncllm.h. They check pointers, call bridge.py, and turn every exception into a status.
#pragma GCC visibility push(default)
#include "asyncllm.h"
#pragma GCC visibility pop

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "python.h"

namespace {

using asyncllm::Answer;

constexpr int kEvent = -1;  // EVENT in status.py, with which the bridge hands over one event of a stream
// An array, as a thread-local object with a destructor would be gone before the functions of `atexit` run.
thread_local char last_error[2048];

// Keeps the reason for asyncllm_last_error, and returns the status.
asyncllm_status report(int status, const char* reason) {
    size_t length = strnlen(reason, sizeof last_error - 1);
    while (length > 0 && (reason[length] & 0xC0) == 0x80) --length;  // don't cut a character in two
    std::memcpy(last_error, reason, length);
    last_error[length] = '\0';
    return asyncllm_status(status);
}

template <class Work>
asyncllm_status guarded(Work work) {
    try {
        const Answer answer = work();
        return report(answer.status, answer.status == ASYNCLLM_OK ? "" : answer.text.c_str());
    } catch (const asyncllm::StartupError& error) {
        return report(ASYNCLLM_STARTUP, error.what());
    } catch (const std::exception& error) {
        return report(ASYNCLLM_FAILED, error.what());
    }
}

template <class... Arguments>
Answer call_on_handle(const char* function, uint64_t handle, Arguments... arguments) {
    if (!asyncllm::is_python_running()) return {ASYNCLLM_CLOSED, 0, "this process has no open engine"};
    return asyncllm::call_bridge(function, handle, arguments...);
}

// An engine's threads must have ended before the destructors of torch run.
void close_all() {
    guarded([] { return call_on_handle("close_all", 0); });
}

int64_t now_ms() {
    return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

const char* asyncllm_version() { return ASYNCLLM_RELEASE; }

int asyncllm_api_version() { return ASYNCLLM_API_VERSION; }

const char* asyncllm_last_error() { return last_error; }

asyncllm_status asyncllm_open(const char* settings, asyncllm_engine* engine) {
    if (engine) engine->id = 0;
    if (!settings || !engine) return report(ASYNCLLM_INVALID, "settings and engine must not be null");
    return guarded([&] {
        asyncllm::start_python();
        const Answer answer = asyncllm::call_bridge("open", 0, 0, "", settings);
        if (answer.status == ASYNCLLM_OK) {
            static std::once_flag once;
            std::call_once(once, [] { std::atexit(close_all); });
        }
        engine->id = answer.handle;
        return answer;
    });
}

asyncllm_status asyncllm_close(asyncllm_engine engine) {
    return guarded([&] { return call_on_handle("close", engine.id); });
}

asyncllm_status asyncllm_submit(asyncllm_engine engine, const char* route, const char* body, asyncllm_request* request) {
    if (request) request->id = 0;
    if (!route || !body || !request) return report(ASYNCLLM_INVALID, "route, body and request must not be null");
    return guarded([&] {
        const Answer answer = call_on_handle("submit", engine.id, 0, route, body);
        request->id = answer.handle;
        return answer;
    });
}

asyncllm_status asyncllm_wait(asyncllm_request request, int64_t timeout_ms, asyncllm_callback callback, void* user_data,
                              char** response) {
    if (response) *response = nullptr;
    return guarded([&] {
        const int64_t began = now_ms();
        for (;;) {
            const int64_t left = timeout_ms < 0 ? -1 : std::max<int64_t>(timeout_ms - (now_ms() - began), 0);
            const Answer answer = call_on_handle(callback ? "next_event" : "result", request.id, left);
            if (answer.status == kEvent) {
                if (callback(answer.text.c_str(), user_data) != 0) return call_on_handle("abandon", request.id);
                if (left >= 0 && now_ms() - began > timeout_ms)
                    return Answer{ASYNCLLM_TIMEOUT, 0, "the request has more to deliver"};
                continue;
            }
            if (answer.status == ASYNCLLM_OK && response && !(*response = strdup(answer.text.c_str())))
                throw std::bad_alloc();
            return answer;
        }
    });
}

asyncllm_status asyncllm_cancel(asyncllm_request request) {
    return guarded([&] { return call_on_handle("cancel", request.id); });
}

asyncllm_status asyncllm_call(asyncllm_engine engine, const char* route, const char* body, asyncllm_callback callback,
                              void* user_data, char** response) {
    if (response) *response = nullptr;
    asyncllm_request request;
    const asyncllm_status status = asyncllm_submit(engine, route, body, &request);
    return status == ASYNCLLM_OK ? asyncllm_wait(request, ASYNCLLM_FOREVER, callback, user_data, response) : status;
}

void asyncllm_free(char* response) { std::free(response); }
