"""Build a program into firmware, run it over a serial link, and compare and time it."""
