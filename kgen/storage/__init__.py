"""Output files: image and video sinks, resume state, metadata and the segment cache."""
