# The library's targets and compiler flags. They lie beside the sources so that the digest below covers them too.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A multiply and an add are fused only where the source says so, or the bits would depend on the compiler.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
find_package(Threads REQUIRED)

set(src ${CMAKE_CURRENT_LIST_DIR})
add_library(asyncllm_cpu SHARED ${src}/abi.cpp ${src}/thread_pool.cpp)
set_target_properties(asyncllm_cpu PROPERTIES SUFFIX .so)
target_include_directories(asyncllm_cpu INTERFACE ${src})
target_link_libraries(asyncllm_cpu PRIVATE Threads::Threads)

# Python computes the same digest (`source_digest` in library.py), and refuses a library that reports another.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${src} ${src}/*.h ${src}/*.cpp ${src}/*.cmake)
list(SORT sources)
set(listing "")
foreach(name ${sources})
  file(SHA256 ${src}/${name} digest)
  string(APPEND listing "${name} ${digest}\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${src}/${name})
endforeach()
string(SHA256 digest "${listing}")
set_property(SOURCE ${src}/abi.cpp PROPERTY COMPILE_DEFINITIONS ASYNCLLM_SOURCE_DIGEST="${digest}")

# One that borrows another's vectors only adds dot products of bytes, and borrows that one's other kernels too.
function(add_isa name vectors dots)
  add_library(${name} OBJECT ${src}/packed_linear.cpp ${src}/byte_kernels.cpp)
  if(name STREQUAL vectors)
    target_sources(${name} PRIVATE ${src}/kernels.cpp)
  endif()
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(
    ${name} PRIVATE ASYNCLLM_ISA=${name} ASYNCLLM_KERNELS=${name}_kernels ASYNCLLM_VEC_HEADER="vec_${vectors}.h"
    ASYNCLLM_DOTS_HEADER="dots_${dots}.h")
  target_link_libraries(asyncllm_cpu PRIVATE ${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(asyncllm_cpu PRIVATE ASYNCLLM_HAS_${upper})
endfunction()

# Portable comes first. The linker keeps the first copy that it meets of each of the standard library's inline
# functions, and that copy must run on every CPU.
add_isa(portable portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 avx2 x86 -mavx2 -mfma -mf16c -mprfchw)
  add_isa(avx512 avx512 x86 -mavx512f -mavx512bw -mfma -mf16c -mprfchw)
  add_isa(avx512_vnni avx512 x86 -mavx512f -mavx512bw -mavx512vnni -mfma -mf16c -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon neon neon)
  add_isa(neon_dot neon neon -march=armv8.2-a+dotprod)
endif()
