"""What every warm-up asks. Plain English that any language model should find easy."""

import math

PASSAGE = (
    "The sun rises in the east and sets in the west. In the morning, people get out of bed, eat breakfast and go to"
    " work or to school. In the evening they come home, have dinner with their family and talk about the day. When it"
    " is dark outside, they turn off the lights and go to sleep."
)
QUESTION = "What is the capital of France?"
UNFINISHED = "Go on with this story. Once upon a time, there was a"  # a base model answers a question with blank lines
RIDDLE = "People get up in the morning, and have their dinner in the evening. When do people have dinner?"
PROMPTS = (QUESTION, UNFINISHED, RIDDLE)  # of three lengths, so that a batch of them is padded
COUNTRY, CAPITAL = "France", "Paris"
# What any model of text can go on with, whatever it was tuned for.
SEQUENCES = {
    "1, 2, 3, 4, 5,": "6",
    "a, b, c, d, e,": "f",
    "one, two, three, four, five,": "six",
    "Monday, Tuesday, Wednesday, Thursday,": "Friday",
    "January, February, March, April,": "May",
}
NEW_TOKENS = 12
PROMPT_SHOWN = 60
TONE_NAME = "(a tone of one second)"
ONLY_A_TONE = "The model heard a tone and no speech, so the accuracy of its transcripts was not judged."


def tone(sample_rate: int, hertz: float = 440.0) -> list[float]:
    """Gives one second of sound, for a model that listens."""
    return [0.3 * math.sin(2 * math.pi * hertz * sample / sample_rate) for sample in range(sample_rate)]


def shortened(prompt: str) -> str:
    return prompt if len(prompt) <= PROMPT_SHOWN else prompt[:PROMPT_SHOWN] + "..."
