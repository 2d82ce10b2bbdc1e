"""A server with OpenAI's API, for one language model.

`engine` and the modules below it need only transformers. `app`, `guard`, `listener` and `protocol`
need the extra `serve`.
"""
