"""Running a transformers model on packed tokens; shared by the sampler and the learner."""
