"""One reader for each data format. `dispatch` chooses among them."""
