"""The rewrites that only GPUs want, ending with the choice of templates."""
