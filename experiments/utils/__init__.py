"""Small helpers that know nothing of studies or runs."""
