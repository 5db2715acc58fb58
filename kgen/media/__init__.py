"""Reads and writes images, video and audio. Does not import torch."""
