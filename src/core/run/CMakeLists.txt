miser_room(run USES miser_base Boost::headers PkgConfig::pcre2 PkgConfig::utf8proc simdjson::simdjson)
