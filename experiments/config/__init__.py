"""What to run: protocols, and the studies that they name."""
