"""Background training and publishing of a group's models, erasure and opt-outs."""
