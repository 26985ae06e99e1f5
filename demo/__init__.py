"""The demo, its miniature SDXL and its dataset."""
