"""From arrays and image files to pixels."""
