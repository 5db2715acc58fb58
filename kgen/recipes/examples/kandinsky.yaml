# An animation in the form of the Kandinsky 3.0 report: four scenes of four seconds, 640x640, 24 fps.

model: kandinsky3
size: 640x640
fps: 24
seed: 3
strength: 0.2
steps: 50
cadence: 2
style: digital-art

scenes:
  - prompt: a wooden village on a frozen river at sunrise
    camera: zoom-in
  - prompt: a birch forest in spring, full of blue flowers
    camera: right
    anchor: true
  - prompt: a field of sunflowers under thunderclouds
    camera: orbit-left
    anchor: true
  - prompt: golden domes among autumn trees at dusk
    camera: [zoom-out, up]
    anchor: true
