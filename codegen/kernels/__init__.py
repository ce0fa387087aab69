"""Elementary functions over IEEE basic operations, so that every backend gives the same bits."""
