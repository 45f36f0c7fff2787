"""Trying a program under each of several configurations: `sweeping` tries them, and `ranking` orders them."""
