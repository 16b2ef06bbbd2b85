"""Feeding, generating and scoring: who goes when, and in how many passes."""
