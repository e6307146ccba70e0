miser_room(watch USES miser_loadtest miser_report ZLIB::ZLIB TESTS_USE miser_no_cuda)
