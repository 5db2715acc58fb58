scenes: [{prompt: hills, camera: zoom-in, seconds: 0.25}]
