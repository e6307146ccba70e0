miser_room(server USES miser_policy miser_wire miser_net miser_run OpenSSL::Crypto)
target_compile_definitions(miser_server PRIVATE MISER_VERSION="${PROJECT_VERSION}")

# The page's files are part of the program, as string literals.
foreach(name index.html page.css page.js chat.js dashboard.js dom.js)
  file(READ page/${name} text)
  string(APPEND PAGE_FILES "{\"${name}\", R\"miser_page(${text})miser_page\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${name})
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "@PAGE_FILES@" @ONLY)
target_include_directories(miser_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
