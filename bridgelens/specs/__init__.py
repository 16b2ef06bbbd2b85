"""The frozen data that edges are made of: their fields, positions and transforms."""
