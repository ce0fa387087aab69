"""Errors, records, files and progress: what every layer needs."""
