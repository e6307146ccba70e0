miser_room(server USES miser_policy miser_wire miser_net OpenSSL::Crypto)

# The page is part of the program, as a string literal.
file(READ page.html PAGE_HTML)
file(CONFIGURE OUTPUT page_html.inc CONTENT "R\"miser_page(@PAGE_HTML@)miser_page\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
target_include_directories(miser_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
