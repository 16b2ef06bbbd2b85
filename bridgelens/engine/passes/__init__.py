"""One pass through the model: the tokens laid out, edited at the sites, and attended to."""
