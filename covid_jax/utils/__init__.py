"""Helpers that know nothing about CT: the filesystem, concurrency and progress reporting."""
