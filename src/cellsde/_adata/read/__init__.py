"""Readers for the input fields of an AnnData: times, labels, masks, the basis and expression."""
