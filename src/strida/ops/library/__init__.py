"""The operators, one family to a module. Every module here is imported when the first model loads."""
