# Turns one photograph into a short 3D video, with no diffusion model.
#
#   kgen animate scenes.yaml --parallax --image photo.jpg

# size: 1280x720   # by default the photograph's own size
depth: midas   # or a grayscale image of your own, in which white is near

scenes:
  - seconds: 6
    # Each speed is a whole wave, so the camera ends where it began and the video loops.
    camera:
      orbit: "4*cos(2*pi*t/6)"
      z: "0.08*sin(2*pi*t/6)"
