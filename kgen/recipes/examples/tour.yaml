# Four landscapes and four camera moves; works with every model, mini included.
#
#   kgen animate scenes.yaml -m mini      built in and offline
#   kgen animate scenes.yaml --preview    the camera alone
#   kgen animate scenes.yaml --scene 3    one scene
#   kgen animate scenes.yaml              SDXL

model: sdxl
seed: 3
fps: 24
strength: 0.35   # how much of each frame is repainted: less is steadier, more is livelier

# size: 854x480        # by default 640x640, or the model's own size if that is smaller
# image: start.jpg     # the first frame; paths are relative to this file
# audio: theme.mp3
# style: oil-painting  # see `kgen list styles`
# fast: true           # denoise only some frames, for several times the speed

scenes:
  - prompt: a red canyon at noon
    camera: zoom-in    # see `kgen list cameras`
    seconds: 4         # the last second blends into the next scene

  - prompt: a pine forest at sunset
    camera: right
    anchor: true       # starts from its own image, so a new `seed` here leaves later scenes alone

  - prompt: green hills at noon, with clouds
    camera: clockwise
    anchor: true
    speed: 0.8

  - prompt: snowy mountains at dawn
    camera: zoom-out
    anchor: true
