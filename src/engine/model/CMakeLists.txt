miser_room(model USES miser_compute miser_weights miser_api)
