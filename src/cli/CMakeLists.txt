# Like a room, but it may use all the others, and main.cc stays out of the library so that tests can have their own.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
set(tests ${sources})
list(FILTER sources EXCLUDE REGEX "(_test|/main)\\.cc$")
list(FILTER tests INCLUDE REGEX "_test\\.cc$")

add_library(miser_cli OBJECT ${sources})
foreach(room ${rooms})
  cmake_path(GET room PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  if(NOT name STREQUAL "cli")
    target_link_libraries(miser_cli PUBLIC $<TARGET_NAME_IF_EXISTS:miser_${name}>)
  endif()
endforeach()

add_executable(miser main.cc)
target_compile_definitions(miser_cli PUBLIC MISER_VERSION="${PROJECT_VERSION}")
# Optimising CLI11 is slow. At -O0, though, the linker would give every room this file's copies of inline functions.
target_compile_options(miser PRIVATE -O1)
target_link_libraries(miser PRIVATE miser_cli CLI11::CLI11)

if(MISER_TESTS AND tests)
  add_executable(cli_test ${tests})
  target_compile_options(cli_test PRIVATE -O0)
  target_link_libraries(cli_test PRIVATE miser_cli GTest::gtest_main)
  add_test(NAME cli COMMAND cli_test)
endif()
