"""Our own forward passes for the attention modules that compute with their keys themselves.

table       which of mlx-lm's classes each adapter serves, and how it takes over their calls
check       compares an adapter with its module, at install
deepseek    latent attention, and its sparse form; gemma and minimax likewise
latent      attends in the latent space, or over expanded keys and values
selection   an indexer's cache and scores
adapter     what is declared of each adapter
"""
