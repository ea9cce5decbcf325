"""The built-in `math` reward finds a completion's final answer, and then compares it."""
