#!/usr/bin/env bash
# Build llama.cpp for this CPU into .venv-llama, and unpack its source there for the converter and the vocabularies.
# The first run takes several minutes. Safe to repeat.
set -euo pipefail
cd "$(dirname "$0")/.."
peer=.venv-llama
version=0.3.36
archive=$peer/llama_cpp_python-$version.tar.gz

test -x $peer/bin/pip || .venv/bin/python -m venv $peer
if ! test -d $peer/source; then
  $peer/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $peer llama-cpp-python==$version
  tar --extract --file $archive --directory $peer
  mv "${archive%.tar.gz}" $peer/source
fi

# CI times nothing, so there the code around ggml's kernels is only lightly optimized, which compiles much sooner.
# Such a build is marked, and any other run replaces it, so that no benchmark meets a slowed rival.
quick=${CI:+-O1}
if [ -n "$quick" ] || ! test -e $peer/quick; then
  $peer/bin/python -c 'import llama_cpp' 2>/dev/null && exit
fi
[ -z "$quick" ] || touch $peer/quick
targets=$peer/source/vendor/llama.cpp/src/CMakeLists.txt
grep -q QUICK_FLAGS $targets || echo 'target_compile_options(llama PRIVATE ${QUICK_FLAGS})' >>$targets
unset CMAKE_CXX_COMPILER_LAUNCHER  # nothing here is compiled twice

# The Python package never loads llama.cpp's library for its command-line tools, which is slow to compile.
sed -i.bak 's/LLAMA_BUILD_COMMON ON/LLAMA_BUILD_COMMON OFF/' $peer/source/CMakeLists.txt
export CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DQUICK_FLAGS=$quick"
$peer/bin/pip install --quiet --no-compile gguf $peer/source
[ -n "$quick" ] || rm -f $peer/quick
