"""What training and the tools need of an SDXL model, whichever host loaded it."""
