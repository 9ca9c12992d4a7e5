"""What CTC, the transducer and alignment share: arguments, checks and the choice of a backend."""
