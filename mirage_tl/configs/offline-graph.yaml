# mirage-tl run offline-graph --data FILE [--env ID]: an agent from flat observations alone.
stages: [encoder, graph, imagination, policy]
env: {maze: null}
dataset: {position: []}
encoder: {class_path: mirage_tl.models.temporal.TemporalEncoder}
graph: {class_path: mirage_tl.graph.temporal.TemporalGraphBuilder}
imagination: {forward: false, inverse: false}
planner: {mode: radius, lookahead: 12, bridge: none}
feedback: {when: never}
policy: {class_path: mirage_tl.models.directional.DirectionalPolicy}
evaluation: {episodes: 250}
