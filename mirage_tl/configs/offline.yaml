# mirage-tl run offline --data PATH --maze NAME: an agent from a dataset, with no simulator steps.
policy: {offline: true}
