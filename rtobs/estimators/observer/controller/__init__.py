"""The controllers that are generated with an observer."""
