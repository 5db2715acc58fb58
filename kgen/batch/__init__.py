"""Batches of jobs: validated first, ordered by model and dependency, and safe to run again."""
