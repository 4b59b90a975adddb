"""The block manager: sequences, their blocks, the steps of a batch, and eviction."""
