"""One config file for each experiment. docs/configuration.md lists the keys."""
