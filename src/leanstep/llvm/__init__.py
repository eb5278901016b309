"""Compile vector code for this CPU, and run it on threads."""
