"""The self-checks, which compare fast code with its reference on the user's machine."""
