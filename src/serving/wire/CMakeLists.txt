miser_room(wire USES miser_api OpenSSL::Crypto PkgConfig::utf8proc)
