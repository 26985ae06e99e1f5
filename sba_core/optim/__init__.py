"""Adalite, the choice of optimizer and the learning-rate schedule."""
