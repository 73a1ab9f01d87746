"""What `import autotune` offers."""
