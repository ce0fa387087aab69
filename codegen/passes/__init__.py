"""Each pass turns one block of statements into another. `pipeline` runs them in order."""
