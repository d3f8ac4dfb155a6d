"""Adds to each finding the facts that may say why it happened."""
