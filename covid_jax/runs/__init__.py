"""What training stores on disk: the run directory, checkpoints, exported weights, and their migrations."""
