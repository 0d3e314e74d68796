"""Where did the quality go? Parity between stages, diagnosis by layer, and the trial of a Qualcomm shard."""
