"""A time course as arrays: its observations, snapshots, units, time range and gene decoder."""
