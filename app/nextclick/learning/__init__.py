"""Learning from closed sessions: mining with drift, training, and publishing versions."""
