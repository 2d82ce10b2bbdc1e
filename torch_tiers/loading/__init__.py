"""The one loader. `loader.py` takes its steps over any `LoadSource`."""
