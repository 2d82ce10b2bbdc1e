"""`StreamedTensor`: one tensor on disk, read a chunk of rows at a time."""
