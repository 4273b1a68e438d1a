"""Pages and plots, each a function of a Result."""
