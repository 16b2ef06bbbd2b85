"""What a context holds: its agents' memories, and its edges with what they have gathered."""
