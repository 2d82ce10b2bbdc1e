"""The steps that `loader.py` takes: open, choose formats, plan, convert, place."""
