"""One file for each protocol: a body becomes a `Query`, and deltas become its reply.

chat, completions    OpenAI's /v1/chat/completions and /v1/completions
responses            OpenAI's /v1/responses, with responses_writer
messages             Anthropic's /v1/messages
openai               what OpenAI's three have in common
body                 the fields that all take, and how a body is checked
writer               what the server needs of a protocol to send a reply
history              builds the messages that chat templates take
"""
