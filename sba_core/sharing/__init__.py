"""Adapters between machines: found by content, installed from uploads, and sent in bundles."""
