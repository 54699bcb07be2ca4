"""Runs trained networks on scans: probabilities, test-time augmentation, masks and classification."""
