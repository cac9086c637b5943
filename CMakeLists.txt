cmake_minimum_required(VERSION 3.18)
project(asyncllm LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "Found neither GCC nor Clang: asyncllm will run on its slow reference kernels.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A multiply and an add are fused only where the source says so, or the bits would depend on the compiler.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
find_package(Threads REQUIRED)

set(src ${PROJECT_SOURCE_DIR}/ops/cpu/src)
add_library(asyncllm_cpu SHARED ${src}/abi.cpp ${src}/thread_pool.cpp)
set_target_properties(asyncllm_cpu PROPERTIES SUFFIX .so)
target_include_directories(asyncllm_cpu INTERFACE ${src})
target_link_libraries(asyncllm_cpu PRIVATE Threads::Threads)
file(SHA256 ${src}/abi.h abi_digest)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${src}/abi.h)
target_compile_definitions(asyncllm_cpu PRIVATE ASYNCLLM_ABI_DIGEST="${abi_digest}")

function(add_isa name)
  add_library(${name} OBJECT ${src}/kernels.cpp)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(
    ${name} PRIVATE ASYNCLLM_ISA=${name} ASYNCLLM_KERNELS=${name}_kernels ASYNCLLM_VEC_HEADER="vec_${name}.h")
  target_link_libraries(asyncllm_cpu PRIVATE ${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(asyncllm_cpu PRIVATE ASYNCLLM_HAS_${upper})
endfunction()

# Portable first: of the standard library's inline functions, the linker keeps the first copy that it meets.
add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx512 -mavx512f -mavx512bw -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
endif()

install(TARGETS asyncllm_cpu LIBRARY DESTINATION asyncllm/ops/cpu)
