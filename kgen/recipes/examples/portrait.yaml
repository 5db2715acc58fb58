# An upright video for phones that climbs from the sea floor to the sky.

size: 480x854
seed: 5
negative: text, frame, blurry

scenes:
  - prompt: a coral reef on the sea floor, shafts of sunlight
    camera: {y: {0: 0, 2: 0.3}}   # keyframes: from rest to full speed in two seconds
  - prompt: a kelp forest with silver fish, seen from below
    camera: {y: 0.3}
    anchor: true
  - prompt: tall sea cliffs with nesting gulls
    camera: {y: 0.3, pitch: 3}
    anchor: true
  - prompt: towering clouds at sunset
    camera: {y: {0: 0.3, 4: 0}, z: {0: 0, 4: 0.3}}
    anchor: true
