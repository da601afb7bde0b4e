"""Native code for this processor, through LLVM."""
