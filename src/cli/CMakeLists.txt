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

target_compile_definitions(miser_cli PUBLIC MISER_VERSION="${PROJECT_VERSION}")

add_custom_target(commit BYPRODUCTS commit.inc COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR}
                  -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/commit.inc -P ${PROJECT_SOURCE_DIR}/cmake/commit.cmake)
add_dependencies(miser_cli commit)
set_source_files_properties(version.cc PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}
                            SKIP_UNITY_BUILD_INCLUSION ON)

add_library(miser_main OBJECT main.cc)
# Optimising CLI11 is slow. At -O0, though, the linker would give every room this file's copies of inline functions.
target_compile_options(miser_main PRIVATE -O1)
target_link_libraries(miser_main PRIVATE miser_cli CLI11::CLI11)

add_executable(miser)
target_link_libraries(miser PRIVATE miser_main miser_cli $<IF:$<BOOL:${MISER_CUDA}>,miser_cuda,miser_no_cuda>)
add_custom_command(TARGET miser POST_BUILD COMMAND miser completion > ${CMAKE_BINARY_DIR}/miser.bash)

if(MISER_TESTS AND tests)
  add_executable(cli_test ${tests})
  target_compile_options(cli_test PRIVATE -O0)
  target_link_libraries(cli_test PRIVATE miser_cli miser_no_cuda GTest::gtest_main)
  add_test(NAME cli COMMAND cli_test)
endif()
