"""`mlx-paged serve`: HTTP over `lm.Engine`. Each module uses only those listed below it.

server        the socket, uvicorn, and an orderly end
app, guards   the routes, and who may use them
exchange      one request's connection
service       takes a query to the engine, and the engine's updates to its reply
reply         a reply while it is generated
switch        decides when the model changes
metrics       what `/metrics` reports
http_json     whole responses, and errors in each protocol's shape
protocols/    one file for each: a body becomes a `Query`, and deltas become its reply
prompts/      a query becomes tokens and a grammar
generation/   the generating thread, the models that it loads, and the other ranks
replies/      generated text becomes reasoning, an answer and tool calls
query, settings, errors, limits    plain data
"""
