"""A query becomes tokens and a grammar. This is slow work, so it runs on threads of its own.

prompt            puts the others together
template          a conversation becomes text
render_process    the program that renders a template which came with a request
image_files       fetches the images of a conversation
grammar           holds a reply to a schema or to a choice of tools
lark              writes that grammar
"""
