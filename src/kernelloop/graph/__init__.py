"""What a reference computes, as data. Importing this does not import torch."""
