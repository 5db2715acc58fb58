# A tunnel that surges on every beat.
#
#   kgen animate scenes.yaml --audio track.mp3 --dry-run --json    shows `beat` at each frame

size: 854x480
seed: 21
style: cyberpunk

# With a soundtrack, remove `bpm` to follow its kick drum. Any schedule can then also read `level`,
# `bass`, `mid` and `treble`, as in z: "0.1 + 1.5*bass".
bpm: 120
# audio: track.mp3
# audio_start: 32.5   # the second of the track at which the video starts

strength: "0.3 + 0.25*beat"

scenes:
  - prompt: an endless subway tunnel lined with glowing cables
    camera: {z: "0.15 + 0.9*beat"}
    seconds: 8   # or, with `bpm`, beats: 16
  - prompt: a narrow night market seen from a speeding tram
    camera: {z: "0.15 + 0.9*beat", roll: "10*cos(pi*t/2)"}
    seconds: 8
    anchor: true
