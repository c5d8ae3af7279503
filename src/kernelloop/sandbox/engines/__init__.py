"""Ways to run an answer, behind the one interface in `base`."""
