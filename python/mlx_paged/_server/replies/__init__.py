"""Generated text becomes reasoning, an answer and tool calls.

delta          the pieces of a reply, which each protocol writes in its own way
choice         splits one sample's text into those pieces
dialect        the markers and the tool parser of a model
call_syntax    how each family writes a tool call, for calls that a grammar enforces
vocabulary     the bytes of each token
"""
