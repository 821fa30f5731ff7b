"""Masks that are saved as pictures, such as PNG files of class numbers."""
