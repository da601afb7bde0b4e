"""One set of templates for every GPU, behind three thin runtimes."""
