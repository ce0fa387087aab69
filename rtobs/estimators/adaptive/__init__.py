"""The adaptive observer: a certified linear observer that learns an unknown term as it runs."""
