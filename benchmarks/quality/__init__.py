"""Benchmarks of output quality and accuracy."""
