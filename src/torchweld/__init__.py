"""torch.compile that finds what breaks it, repairs it, checks the result against eager and says what it did."""
