"""Generate varied English captions from scene labels."""

import random
import re
import string

from training.render import SceneLabels

# fmt: off
TERRAIN_PHRASES = {
    "desert": ("a desert", "the desert", "desert dunes", "sand dunes", "dunes", "a sandy desert",
               "golden dunes", "the sahara", "a dune", "sand", "a dry desert"),
    "mountains": ("mountains", "a mountain", "a mountain range", "rocky mountains", "high peaks",
                  "a mountain valley", "the alps", "rugged mountains", "a valley", "a rocky peak"),
    "snow": ("snowy mountains", "snow", "a snowy valley", "snowy peaks", "a winter landscape",
             "a snowy landscape", "snow covered mountains", "a frozen valley", "a glacier",
             "icy mountains", "mountains in winter", "snowy hills", "a snowy forest"),
    "hills": ("hills", "green hills", "rolling hills", "a meadow", "grassy hills", "a hill",
              "green fields", "the countryside", "meadows", "a field", "grass",
              "rolling green hills"),
    "forest": ("a forest", "a pine forest", "the woods", "pine trees", "trees", "a dense forest",
               "forest hills", "fir trees", "woodland", "a green forest", "pines", "a tree"),
    "lake": ("a lake", "a mountain lake", "a calm lake", "a still lake", "a fjord", "a forest lake",
             "a lake with reflections", "a river", "a lake in the mountains", "a pond",
             "calm water"),
    "sea": ("the sea", "the ocean", "the open sea", "ocean waves", "waves", "a seascape",
            "a calm sea", "rocks in the sea", "the coast", "islands", "an island",
            "a bay", "a beach"),
    "canyon": ("a canyon", "a red canyon", "red cliffs", "red rocks", "mesas", "a desert canyon",
               "the grand canyon", "a gorge", "canyons", "cliffs", "a rocky canyon", "badlands"),
}
# Each entry holds adjectives that precede the terrain phrase, then phrases that follow it.
TIME_PHRASES = {
    "dawn": (("morning", "dawn"), ("at dawn", "at sunrise", "in the morning", "at daybreak",
                                   "in the early morning", "under a pink sky", "at first light")),
    "noon": (("sunny", "sunlit", "bright"), ("at noon", "at midday", "by day", "in daylight",
                                             "on a sunny day", "under a blue sky",
                                             "in the afternoon")),
    "sunset": (("evening", "sunset"), ("at sunset", "at dusk", "in the evening", "at golden hour",
                                       "at twilight", "under an orange sky", "at sundown")),
    "night": (("moonlit", "dark", "night", "starry"),
              ("at night", "at midnight", "by moonlight", "by night", "in the dark",
               "under the night sky", "under the stars", "under a starry sky")),
}
WEATHER_PHRASES = {
    "clear": (("cloudless",), ("with a clear sky", "under clear skies", "in clear weather")),
    "clouds": (("cloudy",), ("with clouds", "under clouds", "under a cloudy sky", "in a storm",
                             "with fluffy clouds", "under a cloud")),
    "fog": (("foggy", "misty", "hazy"), ("in fog", "in the mist", "in the fog", "with haze")),
}
POSITION_PHRASES = {
    "left": ("on the left", "to the left"),
    "middle": ("in the middle", "in the centre", "in the center", "ahead"),
    "right": ("on the right", "to the right"),
}
PREFIXES = ("a view of", "a picture of", "a photo of", "an image of", "flying over",
            "a landscape of", "a beautiful view across", "a wide scene of", "above",
            "we fly through")
SUFFIXES = ("landscape", "beautiful", "scenic", "detailed", "high quality", "peaceful and quiet",
            "vast", "far from it all", "near the horizon")
# fmt: on

# The labels that a caption can state. `disc` is a position, or "shown" if none is stated.
LABEL_VALUES = {
    "terrain": list(TERRAIN_PHRASES),
    "time": list(TIME_PHRASES),
    "weather": list(WEATHER_PHRASES),
    "disc": [*POSITION_PHRASES, "shown"],
}


def sample_scene_labels() -> SceneLabels:
    """Return random labels without rendering an image, for training the text encoders."""
    positions = [*POSITION_PHRASES, "hidden", "hidden"]
    terrain, time, weather, position = (
        random.choice(list(choices))
        for choices in (TERRAIN_PHRASES, TIME_PHRASES, WEATHER_PHRASES, positions)
    )
    return SceneLabels(terrain, time, weather, position)


def generate_caption(
    scene: SceneLabels, random_word_probability: float = 0.25
) -> tuple[str, dict[str, str]]:
    """Return a caption for `scene` and the labels that it states.

    Random words are inserted with `random_word_probability`, so the encoders learn to ignore
    unknown words.
    """
    labels: dict[str, str] = {}
    terrain_phrase = "a landscape"
    if random.random() < 0.96:
        labels["terrain"] = scene.terrain
        terrain_phrase = random.choice(TERRAIN_PHRASES[scene.terrain])
    phrases = []
    adjectives = []
    for label_name, value, table, probability in (
        ("time", scene.time, TIME_PHRASES, 0.9),
        (
            "weather",
            scene.weather,
            WEATHER_PHRASES,
            {"clear": 0.2, "clouds": 0.6, "fog": 1}[scene.weather],
        ),
    ):
        if random.random() < probability:
            labels[label_name] = value
            adjective_choices, phrase_choices = table[value]
            if random.random() < 0.25:
                adjectives.append(random.choice(adjective_choices))
            else:
                phrases.append(random.choice(phrase_choices))
    if scene.disc in POSITION_PHRASES and random.random() < 0.6:
        disc = random.choice(("moon", "full moon") if scene.time == "night" else ("sun", "low sun"))
        labels["disc"] = scene.disc if random.random() < 0.55 else "shown"
        position = random.choice(POSITION_PHRASES.get(labels["disc"], ("",)))
        phrases.append(
            f"{random.choice(('with the', 'under the', 'with a', ''))} {disc} {position}"
        )
        if scene.time == "night":
            labels["time"] = "night"

    tokens = terrain_phrase.split()
    adjective_index = int(tokens[0] in ("a", "an", "the"))
    tokens[adjective_index:adjective_index] = adjectives
    if random.random() < 0.15:
        tokens = tokens[adjective_index:]
    parts = [" ".join(tokens), *random.sample(phrases, len(phrases))]
    if random.random() < 0.15:
        parts[0] = f"{random.choice(PREFIXES)} {parts[0]}"
    elif random.random() < 0.2:
        parts = [re.sub(r"^(at|in|with|under|by|on) ", "", part) for part in parts]
        random.shuffle(parts)
    if random.random() < 0.12:
        parts.append(random.choice(SUFFIXES))
    tokens = random.choice((" ", " ", " ", ", ", ", ", " over ")).join(parts).split()
    while random.random() < random_word_probability:
        random_word = "".join(
            random.choices(string.ascii_lowercase + "aeiouaeiou", k=random.randint(3, 8))
        )
        tokens.insert(random.randint(0, len(tokens)), random_word)
    return " ".join(tokens) + random.choice(("", "", "", ".")), labels
