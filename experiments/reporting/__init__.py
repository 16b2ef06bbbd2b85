"""A run's tables, figures and HTML pages."""
