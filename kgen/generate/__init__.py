"""The sampling loop, and the image and video pipelines built on it."""
