miser_room(wire USES miser_api PkgConfig::utf8proc)
