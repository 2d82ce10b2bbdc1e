"""The loader: open, choose formats, plan, convert, place."""
