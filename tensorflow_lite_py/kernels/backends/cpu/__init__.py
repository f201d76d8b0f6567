"""The back end for CPUs: a C++ library, its loader, and a compiler of row programs for it."""
