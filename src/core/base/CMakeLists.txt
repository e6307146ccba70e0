miser_room(base USES fmt::fmt nlohmann_json::nlohmann_json PkgConfig::utf8proc PkgConfig::yaml simdjson::simdjson
           Threads::Threads)
