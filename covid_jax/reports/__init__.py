"""Self-contained HTML reports, with their figures and tables as files."""
