"""The frozen UNet under training: faster layers that keep less, and 8-bit weights."""
