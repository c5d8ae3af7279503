"""Decides how a program is computed: methods, layouts, what is stored, and which kernel stores it."""
