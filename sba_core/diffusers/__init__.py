"""Diffusers as a host."""
