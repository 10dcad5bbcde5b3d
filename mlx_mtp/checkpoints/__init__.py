"""Finding, downloading, recognising and reading model files."""
