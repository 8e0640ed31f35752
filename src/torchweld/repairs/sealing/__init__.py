"""The parts of the seal repair: operators made at run time, and what is learnt about the code inside them."""
