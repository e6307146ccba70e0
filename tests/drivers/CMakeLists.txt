# Small programs through which the Python tests reach one room. ROOM/NAME.cc becomes the program NAME.
file(GLOB drivers CONFIGURE_DEPENDS */*.cc)
foreach(driver ${drivers})
  cmake_path(GET driver STEM name)
  cmake_path(GET driver PARENT_PATH folder)
  cmake_path(GET folder FILENAME room)
  add_executable(${name} ${driver})
  target_link_libraries(${name} PRIVATE miser_${room})
endforeach()
