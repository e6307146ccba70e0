miser_room(net USES miser_base Boost::headers CURL::libcurl OpenSSL::SSL)
