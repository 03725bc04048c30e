"""Session-based recommenders with online learning."""
