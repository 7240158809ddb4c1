"""The default prompts of a load test: 200 short questions."""

FORMS = (
    "Why do people like {}?|What should I know about {}?|Can you tell me about {}?|How would you describe {}?|"
    "Explain the history of {}.|Give me some facts about {}.|Is it hard to learn about {}?|Say something about {}."
)
TOPICS = (
    "the ocean|classical music|ancient Rome|the planet Mars|green tea|mountain climbing|the human heart|electric cars|"
    "modern art|the rain forest|playing chess|baking bread|old maps|honey bees|long trains|winter sports|the moon|"
    "growing roses|jazz|sailing|volcanoes|the alphabet|solar power|street markets|wild horses"
)
QUESTIONS = [form.format(topic) for topic in TOPICS.split("|") for form in FORMS.split("|")]
