"""Audits of latent channels: what arrives, and whose the receiver takes it to be."""
