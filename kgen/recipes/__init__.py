"""Job schemas, recipes, styles and camera moves. This package does not import torch."""
