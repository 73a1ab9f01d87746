"""The knobs, one file for each family. Every file here lists its own in `KNOBS`, and the registry finds them."""
