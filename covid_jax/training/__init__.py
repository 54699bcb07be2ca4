"""The training loop, its tasks and input pipeline, and the setups for segmentation and classification."""
