"""CTC, the transducer and alignment share these arguments, checks and choices of backend."""
