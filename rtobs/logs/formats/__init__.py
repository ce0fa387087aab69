"""A module for each binary format, with a function `read(path, wanted)`."""
