"""Training code for `mini`, the built-in model, on rendered landscapes."""
