"""Designs: making, storing, checking and running them."""
