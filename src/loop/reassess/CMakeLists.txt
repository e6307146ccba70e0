miser_room(reassess USES miser_isolate miser_run Boost::headers)
