"""The targets that run primitives. `interface` says what each must offer."""
