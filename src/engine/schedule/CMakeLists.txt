miser_room(schedule USES miser_api OpenSSL::Crypto)
