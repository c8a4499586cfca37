"""Tests against other engines. `make judges` runs them, and `make test` does not."""
