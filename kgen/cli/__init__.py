"""The command-line interface. No other layer accesses the terminal."""
