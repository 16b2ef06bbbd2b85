"""Fitted and trained transforms for a link: the translator, the mark and the fuser."""
