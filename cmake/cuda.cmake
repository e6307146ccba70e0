# With MISER_CUDA the CUDA compiler is needed. The tests use it if it is there.
include(CheckLanguage)
if(MISER_TESTS AND NOT MISER_CUDA AND NOT MISER_SANITIZE)
  check_language(CUDA)
endif()
if(MISER_CUDA OR CMAKE_CUDA_COMPILER)
  # Code for 8.0 runs on all of 8.x. Later GPUs compile the PTX of 9.0.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPUs to compile for")
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # which CMake knows only from 3.25.2 on
endif()
