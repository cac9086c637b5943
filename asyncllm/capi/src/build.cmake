set(capi ${CMAKE_CURRENT_LIST_DIR})
add_library(asyncllm SHARED ${capi}/asyncllm.cpp ${capi}/python.cpp ${capi}/find_python.cpp)
set_target_properties(asyncllm PROPERTIES SUFFIX .so)
target_include_directories(asyncllm PRIVATE ${capi}/../include)
target_compile_definitions(asyncllm PRIVATE ASYNCLLM_RELEASE="${SKBUILD_PROJECT_VERSION_FULL}")
# It must never be unloaded, since a thread of its own stays in it.
target_link_options(asyncllm PRIVATE -Wl,-z,nodelete)
target_link_libraries(asyncllm PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
