"""The transport plans and growth rates between consecutive snapshots, from which every model is initialized."""
