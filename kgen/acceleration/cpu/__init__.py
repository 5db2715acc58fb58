"""Optimized CPU replacements for a module's layers."""
