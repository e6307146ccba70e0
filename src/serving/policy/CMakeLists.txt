miser_room(policy USES miser_api OpenSSL::Crypto)
