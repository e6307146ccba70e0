miser_room(runner USES miser_model miser_schedule miser_text)
