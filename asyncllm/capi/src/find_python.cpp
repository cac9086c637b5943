#include "find_python.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "python.h"

namespace asyncllm {
namespace {

namespace fs = std::filesystem;

// Prints a marker, and then a line each for the executable and its shared library.
constexpr const char* kProbe = R"(
import os, sys, sysconfig
import asyncllm.capi
name, folder = sysconfig.get_config_var("INSTSONAME"), sysconfig.get_config_var("LIBDIR")
names = [name, "libpython" + sysconfig.get_config_var("LDVERSION") + ".so.1.0"]
paths = [os.path.join(at, one) for at in (folder, sys.base_prefix + "/lib") for one in names if ".so" in one]
found = next(filter(os.path.exists, paths), names[1])
sys.stdout.buffer.write(os.fsencode(f"found:\n{sys.executable}\n{found}\n"))
)";
constexpr const char* kRemedy = "set ASYNCLLM_PYTHON to the python that asyncllm is installed in";

// This library lies below PREFIX/lib/python3.N, and that Python is PREFIX/bin/python3.N or else on the PATH.
std::string guess_executable() {
    if (const char* chosen = std::getenv("ASYNCLLM_PYTHON"); chosen && *chosen) return chosen;
    Dl_info own{};
    dladdr(reinterpret_cast<void*>(&find_python), &own);
    std::error_code ignored;
    const fs::path library = fs::canonical(own.dli_fname ? own.dli_fname : "", ignored);
    for (fs::path folder = library; folder.has_relative_path(); folder = folder.parent_path()) {
        if (folder.filename().string().rfind("python3", 0) != 0) continue;
        const fs::path beside = folder.parent_path().parent_path() / "bin" / folder.filename();
        return fs::exists(beside, ignored) ? beside : folder.filename();
    }
    return "python3";
}

std::string for_shell(const std::string& word) {
    std::string quoted = "'";
    for (const char character : word) quoted += character == '\'' ? "'\\''" : std::string(1, character);
    return quoted + "'";
}

std::string output_of(const std::string& command) {
    std::string output;
    if (FILE* child = popen(command.c_str(), "re")) {
        for (int character; (character = std::fgetc(child)) != EOF;) output += char(character);
        pclose(child);
    }
    return output;
}

}  // namespace

Installation find_python() {
    const std::string guess = guess_executable();
    // With -P, a folder named asyncllm in the working directory does not pass for the package.
    std::string output = output_of(for_shell(guess) + " -P -c " + for_shell(kProbe) + " 2>&1 </dev/null");
    const std::string marker = "found:\n";
    if (const size_t found = output.find(marker); found != std::string::npos) {
        const size_t first = found + marker.size(), second = output.find('\n', first) + 1;
        return {output.substr(first, second - 1 - first), output.substr(second, output.find('\n', second) - second)};
    }
    output.erase(output.find_last_not_of('\n') + 1);
    const std::string last_line = output.substr(output.find_last_of('\n') + 1);
    throw StartupError("can't run asyncllm in " + guess + " (" + last_line + "): " + kRemedy);
}

}  // namespace asyncllm
