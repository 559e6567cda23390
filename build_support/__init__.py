"""What `setup.py` builds with. It is not installed."""
