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
include(../../cmake/compiler.cmake)
include(../../cmake/rooms.cmake)
add_link_options(-static)

set(gtest /usr/src/googletest/googletest)
add_library(gtest_main STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_include_directories(gtest_main SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
add_library(GTest::gtest_main ALIAS gtest_main)

set(FMT /usr/include/fmt)
include(../../cmake/compute_alone.cmake)
target_compile_options(miser_weights PRIVATE -O1)
