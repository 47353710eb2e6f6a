# mirage-tl run offline-events --data FILE [--env ID]: plans through states that the data never held.
stages: [events, graph, forward, inverse, imagination, policy]
env: {maze: null}
dataset: {position: []}
events: {class_path: mirage_tl.events.discovery.EventDiscovery}
graph: {class_path: mirage_tl.events.graph.EventGraph}
forward: {class_path: mirage_tl.events.forward.EventForwardModel}
inverse: {class_path: mirage_tl.events.inverse.EventInverseModel}
imagination: {class_path: mirage_tl.events.stages.EventImagination}
planner: {class_path: mirage_tl.events.stages.EventPlanning}
feedback: {when: never}
policy: {class_path: mirage_tl.events.policy.EventPolicy}
evaluation: {episodes: 250}
