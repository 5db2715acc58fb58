"""LoRA fine-tuning. It runs outside the engine, which only does inference."""
