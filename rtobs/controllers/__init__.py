"""Feedback laws that act on the estimate."""
