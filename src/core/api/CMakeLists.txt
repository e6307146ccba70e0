miser_room(api USES miser_base)
