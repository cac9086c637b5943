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
$peer/bin/python -c 'import llama_cpp' 2>/dev/null && exit

# The Python package never loads llama.cpp's library for its command-line tools, which is slow to compile.
sed -i.bak 's/LLAMA_BUILD_COMMON ON/LLAMA_BUILD_COMMON OFF/' $peer/source/CMakeLists.txt
CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $peer/bin/pip install --quiet --no-compile gguf $peer/source
