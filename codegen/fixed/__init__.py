"""Fixed point: a pass that turns a program over reals into one over 32-bit integers."""
