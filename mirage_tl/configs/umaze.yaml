# MIRAGE on the U maze. This is the default recipe: `mirage-tl run umaze --print-config` lists it.
seed: 0
