"""The rewrites that only the CPU wants, ending with the choice of templates."""
