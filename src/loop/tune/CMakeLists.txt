miser_room(tune USES miser_report miser_measure miser_runner miser_policy)
