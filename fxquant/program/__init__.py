"""Programs as data: their sizes, arithmetic, checks and text form."""
