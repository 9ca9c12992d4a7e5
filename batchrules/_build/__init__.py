"""Compiles and loads the C++ library."""
