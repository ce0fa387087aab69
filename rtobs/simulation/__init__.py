"""The true plant of a spec's [simulation], which may differ from its model."""
