"""Conversion of Deforum settings files to recipes."""
