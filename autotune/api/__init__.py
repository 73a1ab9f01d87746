"""The public functions and `Result`, which `import autotune` offers."""
