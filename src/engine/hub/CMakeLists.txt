miser_room(hub USES miser_net OpenSSL::Crypto)
