"""The parts of defer: what is copied, where it goes, who could catch its error, and its emission."""
