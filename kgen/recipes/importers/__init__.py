"""Importers of other tools' settings, prompt lists and batch files."""
