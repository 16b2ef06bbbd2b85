"""Training the links that are learned: a mark of ownership, a fuser and a translator."""
