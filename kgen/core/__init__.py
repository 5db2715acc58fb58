"""Shared types, atomic writes, locks, hashing, the disk cache and HTML rendering."""
