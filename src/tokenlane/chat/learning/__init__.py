"""How a model writes its replies, learnt from what its template writes for a few sample turns."""
