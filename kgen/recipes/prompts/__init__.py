"""Prompt processing: emphasis syntax, wildcards, styles and language detection."""
