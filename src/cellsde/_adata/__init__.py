"""The only code that knows where things live in an AnnData."""
