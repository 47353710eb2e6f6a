"""Planning over events: changes to the part of a state that lasts."""
