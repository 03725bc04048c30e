"""Change detection for attribute values, steps, patterns and scalar signals."""
