"""Field mapping: converts source events to clicks and catalogue entries."""
