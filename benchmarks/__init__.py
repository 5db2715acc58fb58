"""Speed and quality benchmarks that compare kgen with stock diffusers and a Deforum-style loop."""

from kgen.core.environment import configure_libraries

configure_libraries()
