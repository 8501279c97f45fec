"""Readers of users' files and data sets, and the splits that tasks are dealt into."""
