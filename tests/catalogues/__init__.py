"""torch's own lists of modules and optimizers, with the sample inputs that torch tests them on, held to eager."""
