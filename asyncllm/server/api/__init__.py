"""What the APIs share: request fields, and the steps between a request and `asyncllm.chat`.

Each API has a folder beside this one, with its routes, a reader of its requests and a writer of its responses.
"""
