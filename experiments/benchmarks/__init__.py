"""Speed against other ways of getting the same numbers: `python -m` this package."""
