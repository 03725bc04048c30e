"""A/B experiments: variant assignment, event counting and statistical reports."""
