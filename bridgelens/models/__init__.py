"""Loading models, and driving them a pass at a time. Nothing here is public."""
