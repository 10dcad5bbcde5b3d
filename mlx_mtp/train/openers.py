"""First words for the requests that the model makes up, so that they cover many kinds of task."""

import random

_LANGUAGES = ["Python"] * 8 + ["JavaScript"] * 2 + ["Java", "C++", "C", "Go", "Rust", "TypeScript"]
_CODE = [
    "Write a {language} function that",
    "Write a {language} function to",
    "Write a function in {language} that takes",
    "Write a {language} program that",
    "Write a {language} class for",
    "Write a {language} script to",
    "Create a {language} function that returns",
    "Implement a {language} function to find",
    "Implement a",
    "How do I use {language} to",
    "In {language}, how can I",
    "Show me {language} code that",
    "Fix the bug in this {language} code:\n\n```",
    "Write unit tests in {language} for",
    "Write a SQL query to",
    "Write a bash script that",
    "Create an HTML page",
]
_PROSE = [
    "",
    "What is the",
    "What are the",
    "What are some",
    "Why do",
    "Why is",
    "How does",
    "How can I",
    "Who was",
    "Explain how",
    "Explain the difference between",
    "Describe the",
    "Tell me about",
    "Can you help me",
    "I'm trying to",
    "I need advice on",
    "Give me a recipe for",
    "Give me tips for",
    "List five",
    "Compare",
    "Write a short story about",
    "Write a poem about",
    "Write an email to",
    "Write a paragraph about",
    "Summarize this text:",
    "Rewrite this sentence to be more formal:",
    "Correct the grammar in this text:",
    "Return a JSON object that",
    "Make a table of",
    "Create a plan for",
    "Solve for x:",
    "A store sells",
    "Calculate the",
]
# One that ends in a full stop is the whole request.
_FOLLOW_UPS = [
    "Now change it so that",
    "Can you also",
    "What about",
    "Why did you",
    "Thanks. How would I",
    "That is wrong, because",
    "Give me another example.",
    "Explain that step by step.",
    "Say the same more briefly.",
    "Write it again, with more detail.",
]
_CODE_SHARE = 0.45


def choose_opener(rng: random.Random) -> str:
    if rng.random() < _CODE_SHARE:
        return rng.choice(_CODE).format(language=rng.choice(_LANGUAGES))
    return rng.choice(_PROSE)


def choose_follow_up(rng: random.Random) -> str:
    return rng.choice([*_FOLLOW_UPS, choose_opener(rng), choose_opener(rng)])
