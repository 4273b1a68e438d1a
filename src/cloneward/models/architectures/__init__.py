"""Networks for small images, with the layer sizes of the papers."""
