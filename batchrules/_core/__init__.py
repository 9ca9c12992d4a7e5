"""The chains of rules, their switch, and all the Python that uses torch's private parts."""
