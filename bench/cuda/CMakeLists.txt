# gpu_bench alone. Beyond the CUDA toolkit it needs only fmt's headers, in the folder FMT.
cmake_minimum_required(VERSION 3.22)
project(miser_gpu LANGUAGES CXX)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(CMAKE_BUILD_TYPE Release)
set(MISER_CUDA ON)
include(../../cmake/compiler.cmake)
include(../../cmake/cuda.cmake)
include(../../cmake/rooms.cmake)
include(../../cmake/compute_alone.cmake)

set(model block network stack tensors blocks/attention blocks/embedding blocks/layer_norm blocks/mlp draft/draft_stack heads/lm heads/pooling)
list(TRANSFORM model REPLACE ".+" ${src}/engine/model/\\0.cc)
add_executable(gpu_bench gpu_bench.cc ${src}/loop/bench/bench_case.cc ${model})
target_link_libraries(gpu_bench PRIVATE miser_cuda)
