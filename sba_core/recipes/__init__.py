"""A run's settings from a file: our own TOML, or a training config of kohya's."""
