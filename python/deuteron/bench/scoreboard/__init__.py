"""What `deuteron report` and `deuteron compare` make of results files."""
