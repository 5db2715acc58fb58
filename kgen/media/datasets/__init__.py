"""Readers for directories of captioned images, shared by `kgen train` and `kgen curate`."""
