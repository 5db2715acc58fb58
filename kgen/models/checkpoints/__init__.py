"""Resolve model names to files on disk, without importing torch."""
