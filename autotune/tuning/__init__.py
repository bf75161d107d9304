"""One problem, from a call to a stored winner."""
