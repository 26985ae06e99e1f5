"""A real ComfyUI for the demo, the tests and the benchmark. No part of the node pack."""
