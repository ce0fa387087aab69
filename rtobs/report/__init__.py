"""Self-contained HTML reports, and the one-screen verdict."""
