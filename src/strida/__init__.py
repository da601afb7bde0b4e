"""Strida compiles neural networks to native code for the machine it runs on."""
