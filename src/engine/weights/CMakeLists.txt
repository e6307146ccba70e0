miser_room(weights USES miser_base simdjson::simdjson)
