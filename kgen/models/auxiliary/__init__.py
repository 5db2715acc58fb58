"""Auxiliary models: depth estimation, captioning, classification, upscaling and translation."""
