"""The Faust runner."""
