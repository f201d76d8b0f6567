"""Variables, and compiling the code that uses them."""
