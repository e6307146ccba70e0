# The op tests alone, for 64-bit Arm. It needs no Arm libraries: fmt and GoogleTest are compiled from their packages.
cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(miser_arm LANGUAGES CXX)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(MISER_TESTS ON)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
set(src ${CMAKE_CURRENT_LIST_DIR}/../../src)
include(../../cmake/compiler.cmake)
include(../../cmake/rooms.cmake)
add_link_options(-static)

file(COPY /usr/include/fmt DESTINATION include)
add_compile_definitions(FMT_HEADER_ONLY)
include_directories(${CMAKE_BINARY_DIR}/include ${src})

set(gtest /usr/src/googletest/googletest)
add_library(gtest_main STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_include_directories(gtest_main SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
add_library(GTest::gtest_main ALIAS gtest_main)

add_library(miser_api STATIC ${src}/core/base/check.cc ${src}/core/base/file.cc ${src}/core/base/machine.cc
                             ${src}/core/base/memory.cc ${src}/core/base/thread_pool.cc ${src}/core/base/words.cc)
add_library(miser_weights STATIC ${src}/engine/weights/blocks.cc ${src}/engine/weights/quantize.cc
                                 ${src}/engine/weights/scale_search.cc ${src}/engine/weights/tensor.cc)
target_compile_options(miser_weights PRIVATE -O1)
target_link_libraries(miser_weights PUBLIC miser_api)
add_subdirectory(${src}/engine/compute compute)
