"""From a folder to pictures, captions and buckets."""
