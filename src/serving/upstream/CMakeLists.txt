miser_room(upstream USES miser_wire miser_net)
