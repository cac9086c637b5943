// Finds the Python that this library was installed into.
#pragma once

#include <string>

namespace asyncllm {

struct Installation {
    std::string executable, shared_library;
};

// It runs that Python once, as a child. One that can't start would end the process that it started in.
Installation find_python();

}  // namespace asyncllm
