"""Plugin models: their interfaces, loading and conformance checks."""
