"""What every certificate is built from: enclosures, matrix inequalities and exact checks."""
