none: {}
digital-art:
  prompt: "digital painting of {prompt}, vivid colours, clean shapes, dramatic light"
  negative: photograph, grain
pixel-art:
  prompt: "pixel art of {prompt}, 16-bit game scene, limited palette, crisp square pixels"
  negative: blur, smooth gradients, photograph
cartoon:
  prompt: "cartoon of {prompt}, bold outlines, flat bright colours, playful shapes"
  negative: photograph, gloomy
portrait-photo:
  prompt: "portrait photograph of {prompt}, 85 mm lens, soft window light, shallow focus"
  negative: drawing, painting, plastic skin
studio-photo:
  prompt: "studio photograph of {prompt}, plain backdrop, softbox lighting, sharp detail"
  negative: drawing, painting, clutter
cyberpunk:
  prompt: "{prompt}, cyberpunk, neon signs, wet streets, magenta and cyan glow"
  negative: rustic, pastel
3d-render:
  prompt: "3D render of {prompt}, ray-traced light, smooth materials, soft shadows"
  negative: flat, sketch, grain
classicism:
  prompt: "{prompt}, classical academic painting, balanced composition, restrained warm colours"
  negative: photograph, neon, abstract
anime:
  prompt: "anime still of {prompt}, cel shading, fine line work, painted background"
  negative: photograph, 3D render
oil-painting:
  prompt: "oil painting of {prompt}, thick visible brush strokes, rich pigment on canvas"
  negative: photograph, glossy render
pencil-drawing:
  prompt: "pencil drawing of {prompt}, graphite hatching on white paper"
  negative: colour, photograph
khokhloma:
  prompt: "{prompt}, Khokhloma folk painting, red and gold berries and curling leaves on black lacquer"
  negative: photograph, blue
aivazovsky:
  prompt: "{prompt}, romantic oil painting by Ivan Aivazovsky, glowing sky, translucent water"
  negative: photograph, flat colours
kandinsky:
  prompt: "{prompt}, abstract painting by Wassily Kandinsky, circles, darting lines, ringing colours"
  negative: photograph, realistic
malevich:
  prompt: "{prompt}, suprematist painting by Kazimir Malevich, flat geometric shapes on white"
  negative: photograph, shading, ornament
picasso:
  prompt: "{prompt}, cubist painting by Pablo Picasso, fractured planes, several viewpoints at once"
  negative: photograph, realistic
