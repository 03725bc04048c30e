"""The public routes and the script that a shop's pages use."""
