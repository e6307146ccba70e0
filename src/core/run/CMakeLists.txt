miser_room(run USES miser_base simdjson::simdjson)
