"""How the bytes move: directly if they are pinned, through a ring, or by the driver."""
