"""How well an SBA learns beside a LoRA, on the miniature."""
