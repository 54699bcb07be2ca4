"""The scripts that train the bundled weights, fit the package's other constants, and evaluate both."""
