"""This folder is put on the command's PYTHONPATH, so it holds nothing but the file that Python runs as it starts."""
