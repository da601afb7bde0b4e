"""What a plan compiles to on every device: its format, its assembler and its interpreter."""
