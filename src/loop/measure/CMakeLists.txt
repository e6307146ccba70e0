miser_room(measure USES miser_base miser_net miser_run OpenSSL::Crypto simdjson::simdjson)
