"""One module per model family, and their base classes."""
