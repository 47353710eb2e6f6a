# mirage-tl run offline --data PATH --maze NAME: an agent from a dataset, with no simulator steps.
stages: [encoder, graph, forward, inverse, strides, imagination, policy]
policy: {class_path: mirage_tl.models.offline.OfflinePolicy}
