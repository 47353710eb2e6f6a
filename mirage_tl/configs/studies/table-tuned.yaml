title: The paper's Table 1 under the tuned recipe
seeds: [0, 1, 2]
overrides: [evaluation.episodes=128]
runs:
  RS, RG: {config: rs-rg, published: 0.617}
  RS, LG: {config: rs-lg, published: 0.582}
  LS, LG: {config: ls-lg, published: 0}
  RS, RSG, RG, motion planning: {config: rs-rsg-rg-motion, published: 0.547}
  RS, LSG, LG, motion planning: {config: rs-lsg-lg-motion, published: 0.512}
  LS, LSG, LG, motion planning: {config: ls-lsg-lg-motion, published: 0.008}
  LS, LSG, LG, forward imagination: {config: ls-lsg-lg-forward, published: 0}
  LS, LSG, LG, inverse imagination: {config: ls-lsg-lg-inverse, published: 0}
  RS, LSG, LG, inverse imagination: {config: rs-lsg-lg-inverse, published: 0.652}
  RS, LSG, LG, forward imagination: {config: rs-lsg-lg-forward}
