"""The public API: one module for each command, which defines the function of the same name."""
