"""A package, so that the engine that conftest.py keeps is closed after these modules."""
