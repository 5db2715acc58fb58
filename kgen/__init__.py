"""Diffusion images and video from the command line."""

__version__ = "0.6.0"
