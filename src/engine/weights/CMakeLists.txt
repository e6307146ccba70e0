miser_room(weights USES miser_base simdjson::simdjson)

# Every weight passes through these loops at load, so they are vectorised in every preset.
set_source_files_properties(blocks.cc quantize.cc scale_search.cc PROPERTIES COMPILE_OPTIONS
                            "-O3;-fno-trapping-math;-U_GLIBCXX_ASSERTIONS")
