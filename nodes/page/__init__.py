"""The server's half of the page in web/: its routes, and the live state of runs."""
