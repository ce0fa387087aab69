"""C for the target: the serial server, startup code and one small port per board."""
