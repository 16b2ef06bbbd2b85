"""Users' own code at the sites: TransformerLens hooks, and nnsight traces."""
