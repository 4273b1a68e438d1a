"""From what a user names (a file, a URL, an object) to a Target, and back to a file."""
