"""The script that made demo/mini_sdxl, demo/dataset and demo/held_out."""
