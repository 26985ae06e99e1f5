"""The nearest ordinary LoRA to an adapter, for tools that cannot load an SBA."""
