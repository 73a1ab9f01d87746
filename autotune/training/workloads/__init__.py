"""What is trained: a Hugging Face model, the user's factory, or the user's script."""
