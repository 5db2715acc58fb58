"""Merges LoRA, DoRA, LoHa and LoKr adapters into the weights of any module."""
