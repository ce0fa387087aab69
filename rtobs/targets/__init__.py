"""From a design to a board: generated files, hardware-in-the-loop runs and their reports."""
