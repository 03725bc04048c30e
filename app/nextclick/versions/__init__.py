"""Model versions: vocabulary, serialisation and storage."""
