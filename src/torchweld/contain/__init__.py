"""Finding the compiler's own faults in a graph, and compiling round them."""
