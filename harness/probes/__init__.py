"""Node packs for a test server. Each file is copied into its custom_nodes."""
