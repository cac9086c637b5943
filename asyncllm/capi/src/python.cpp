// Python's functions are looked up when it starts, and all are of its stable ABI. So this file needs none of Python's
// headers, and one build serves every version.
#include "python.h"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <future>
#include <mutex>
#include <thread>

#include "find_python.h"

namespace asyncllm {
namespace {

struct PyObject;

struct Functions {
    int (*Py_IsInitialized)();
    wchar_t* (*Py_DecodeLocale)(const char*, size_t*);
    void (*Py_SetProgramName)(const wchar_t*);
    void (*Py_InitializeEx)(int install_signal_handlers);
    void* (*PyEval_SaveThread)();
    int (*PyGILState_Ensure)();
    void (*PyGILState_Release)(int);
    PyObject* (*PyImport_ImportModule)(const char*);
    PyObject* (*PyObject_CallMethod)(PyObject*, const char*, const char*, ...);
    PyObject* (*PyObject_Repr)(PyObject*);
    int (*PyArg_ParseTuple)(PyObject*, const char*, ...);
    const char* (*PyUnicode_AsUTF8AndSize)(PyObject*, ssize_t*);
    void (*PyErr_Fetch)(PyObject**, PyObject**, PyObject**);
    void (*PyErr_Clear)();
    void (*Py_DecRef)(PyObject*);
} py;

std::mutex starting;
std::atomic<pid_t> owner{0};  // the process in which `bridge` was imported
PyObject* bridge;

void look_up_functions(void* library) {
    const auto look_up = [library](auto& function, const char* name) {
        function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
        if (!function) throw StartupError(std::string("this Python has no ") + name);
    };
#define LOOK_UP(name) look_up(py.name, #name)
    LOOK_UP(Py_IsInitialized), LOOK_UP(Py_DecodeLocale), LOOK_UP(Py_SetProgramName), LOOK_UP(Py_InitializeEx);
    LOOK_UP(PyEval_SaveThread), LOOK_UP(PyGILState_Ensure), LOOK_UP(PyGILState_Release), LOOK_UP(PyImport_ImportModule);
    LOOK_UP(PyObject_CallMethod), LOOK_UP(PyObject_Repr), LOOK_UP(PyArg_ParseTuple), LOOK_UP(PyUnicode_AsUTF8AndSize);
    LOOK_UP(PyErr_Fetch), LOOK_UP(PyErr_Clear), LOOK_UP(Py_DecRef);
}

class Gil {
public:
    Gil() : state_(py.PyGILState_Ensure()) {}
    ~Gil() { py.PyGILState_Release(state_); }

private:
    const int state_;
};

struct Reference {
    PyObject* object = nullptr;

    ~Reference() { py.Py_DecRef(object); }
};

std::string take_exception() {
    Reference type, value, traceback;
    py.PyErr_Fetch(&type.object, &value.object, &traceback.object);
    const Reference shown{py.PyObject_Repr(value.object)};
    const char* text = shown.object ? py.PyUnicode_AsUTF8AndSize(shown.object, nullptr) : nullptr;
    py.PyErr_Clear();
    return text ? text : "an unknown error in Python";
}

// Starting Python changes the locale, and importing `signal` takes over SIGINT. Both are the caller's, so are put back.
void initialize(const std::string& executable, void* library) {
    struct sigaction interrupt;
    sigaction(SIGINT, nullptr, &interrupt);
    const std::string locale = std::setlocale(LC_CTYPE, nullptr);
    py.Py_SetProgramName(py.Py_DecodeLocale(executable.c_str(), nullptr));
    if (int* utf8_mode = static_cast<int*>(dlsym(library, "Py_UTF8Mode"))) *utf8_mode = 1;
    py.Py_InitializeEx(0);
    py.Py_DecRef(py.PyImport_ImportModule("signal"));
    py.PyErr_Clear();
    sigaction(SIGINT, &interrupt, nullptr);
    std::setlocale(LC_CTYPE, locale.c_str());
    py.PyEval_SaveThread();
}

void load_python() {
    if (const auto is_running = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "Py_IsInitialized"));
        is_running && is_running())
        return look_up_functions(RTLD_DEFAULT);  // the caller has one of its own, or an earlier try has started it
    const Installation python = find_python();
    // The symbols are global, because compiled modules such as torch's expect to find them in the process.
    void* library = dlopen(python.shared_library.c_str(), RTLD_NOW | RTLD_GLOBAL);
    if (!library)
        throw StartupError(python.executable + " has no shared library (" + dlerror() +
                           "): install its libpython package, or use a Python built with --enable-shared");
    look_up_functions(library);
    // Python takes the thread that starts it for the main thread, and knows it by an id that an ended thread would
    // pass on to another. So it gets a thread of its own, which never ends and takes no signals.
    std::promise<void> started;
    std::future<void> has_started = started.get_future();
    std::thread([executable = python.executable, library, started = std::move(started)]() mutable {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        initialize(executable, library);
        started.set_value();
        for (;;) pause();
    }).detach();
    has_started.get();
}

}  // namespace

void start_python() {
    if (owner != 0 && !is_python_running()) throw StartupError("can't open an engine in a fork of a process that has had one");
    const std::lock_guard lock(starting);
    if (owner != 0) return;
    load_python();
    const Gil gil;
    if (!(bridge = py.PyImport_ImportModule("asyncllm.capi.bridge")))
        throw StartupError("can't import asyncllm: " + take_exception());
    owner = getpid();
}

bool is_python_running() { return owner == getpid() && py.Py_IsInitialized(); }

Answer call_bridge(const char* function, uint64_t handle, int64_t timeout_ms, const char* route, const char* json) {
    const Gil gil;
    const Reference result{py.PyObject_CallMethod(bridge, "dispatch", "sKLyy", function, (unsigned long long)handle,
                                                  (long long)timeout_ms, route, json)};
    int status;
    unsigned long long returned;
    const char* text;
    if (!result.object || !py.PyArg_ParseTuple(result.object, "iKy", &status, &returned, &text))
        throw std::runtime_error(take_exception());
    return {status, returned, text};
}

}  // namespace asyncllm
