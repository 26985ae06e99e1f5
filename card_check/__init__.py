"""`python dev.py check`: the pack on a user's own card, with their ComfyUI and no network."""
