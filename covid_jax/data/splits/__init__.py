"""Patient-level train, validation and test splits (`assignment`), and the checks against data `leakage`."""
