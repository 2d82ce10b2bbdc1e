"""A server with OpenAI's API, for one language model. It needs the extra `serve`."""
