"""Prove how far a network controller can stray from its reference model."""
