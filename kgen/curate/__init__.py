"""Filters a dataset of captioned images, using the checks in the Kandinsky 3 report."""
