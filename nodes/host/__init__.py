"""ComfyUI as a host: its folders, its models and its progress bar."""
