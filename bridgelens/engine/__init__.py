"""The machinery under `Context`. Nothing here is public."""
