"""Runs plans: downloads, the engine, and the executors (in-process, worker and Ray)."""
