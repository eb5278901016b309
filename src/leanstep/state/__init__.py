"""What a parameter's state consists of, where it lives, and how it is read, checked and converted."""
