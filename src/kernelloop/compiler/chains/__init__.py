"""The writer for chains of ops, whose very regular answers the smallest models are trained on."""
