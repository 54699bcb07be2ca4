"""Clinical measurements from a scan and its masks, and the anatomy that they need. Imports no JAX."""
