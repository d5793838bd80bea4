"""From calibration's statistics to grids, rounded weights and the reference graph."""
