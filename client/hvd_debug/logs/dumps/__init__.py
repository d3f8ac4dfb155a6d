"""Reads dumps that people already have into the same rank reports that a live job gives."""
