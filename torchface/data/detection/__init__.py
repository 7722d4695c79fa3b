"""Detect faces and their landmarks in uncropped images."""
