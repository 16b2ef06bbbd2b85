"""Finished runs: opening, pooling, comparing and labelling them."""
