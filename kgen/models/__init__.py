"""The model catalog, the model manager, and a module for each model family."""
