"""Host-side CT code: file I/O, geometry, masks, preprocessing and quality control. Does not import JAX."""
