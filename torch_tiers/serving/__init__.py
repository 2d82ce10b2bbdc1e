"""A server with the APIs of OpenAI and Anthropic. It needs the extra `serve`."""
