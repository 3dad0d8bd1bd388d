"""Uses a saved model: prediction, evaluation and further incremental learning."""
