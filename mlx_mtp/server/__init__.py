"""OpenAI's and Anthropic's HTTP APIs over one model, with several answers sharing each round."""
