"""Recognition engines: method names, training configurations and embedding extractors."""
