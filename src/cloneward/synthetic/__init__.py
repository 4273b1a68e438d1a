"""Images made from nothing, and ways to distort images."""
