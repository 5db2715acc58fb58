"""Side-by-side studies: batch generation of a grid, blind voting, and the report."""
