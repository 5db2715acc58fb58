"""Plans jobs for stock diffusers pipelines, without importing torch."""
