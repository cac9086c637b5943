cmake_minimum_required(VERSION 3.18)
project(replay LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)
add_subdirectory(../.. kernels)
add_executable(replay replay.cpp)
target_link_libraries(replay PRIVATE asyncllm_cpu Threads::Threads)

# The library's very objects, for a machine with no loader.
get_target_property(linked asyncllm_cpu LINK_LIBRARIES)
add_executable(static_replay EXCLUDE_FROM_ALL replay.cpp $<TARGET_OBJECTS:asyncllm_cpu>)
target_include_directories(static_replay PRIVATE $<TARGET_PROPERTY:asyncllm_cpu,INTERFACE_INCLUDE_DIRECTORIES>)
list(FILTER linked EXCLUDE REGEX "::")
target_link_libraries(static_replay PRIVATE ${linked} Threads::Threads -static)
