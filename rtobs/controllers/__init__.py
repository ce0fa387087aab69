"""Use a design's own controller."""
