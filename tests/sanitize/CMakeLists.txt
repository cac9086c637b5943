cmake_minimum_required(VERSION 3.18)
project(replay LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)
add_subdirectory(../.. kernels)
add_executable(replay replay.cpp)
target_link_libraries(replay PRIVATE asyncllm_cpu Threads::Threads)
