"""Text encoders, textual inversions and the prompt embedding cache."""
