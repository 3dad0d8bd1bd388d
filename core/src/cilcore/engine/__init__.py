"""The incremental learning loop: the learner, the model and the trainer."""
