"""Frame-to-frame operations shared by animation and video-to-video."""
