"""The adapter: its equation, its storage, its hooks on a UNet and its file."""
