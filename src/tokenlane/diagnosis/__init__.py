"""What a model is and what is wrong with it: `inspect` and `doctor`."""
