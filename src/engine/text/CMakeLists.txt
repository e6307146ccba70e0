miser_room(text USES miser_api miser_weights PkgConfig::pcre2 PkgConfig::utf8proc simdjson::simdjson OpenSSL::Crypto)
