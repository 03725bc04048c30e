"""The state directory: persistence, the journal, migrations and visitor deletion."""
