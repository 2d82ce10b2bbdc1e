"""The token loop: sequences, the scheduler, the sampler and the runners."""
