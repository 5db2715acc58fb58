# One valley from dawn to night, with slow transitions; works with mini.
# Its scenes have no `anchor`, so each continues the same landscape.

aspect: "16:9"
seed: 12
transition: 2

scenes:
  - prompt: a mountain lake at dawn, in the mist
    camera: [right, live]
    speed: 0.5
  - prompt: a mountain lake at noon, with clouds
    camera: [right, live]
    speed: 0.5
  - prompt: a mountain lake at sunset
    camera: [right, live]
    speed: 0.5
  - prompt: a mountain lake at night, under the full moon
    camera: [right, live]
    speed: 0.5
