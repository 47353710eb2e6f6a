# The default recipe, on data from which a 2 m band across each of the three corridors is removed.
recipe: umaze
damage: {kind: bands, bands: 3, width: 2}
