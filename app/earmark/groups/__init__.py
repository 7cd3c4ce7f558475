"""Groups: sets of speakers that are trained and searched together."""
