"""The 2.5D camera animation: timeline, camera, disparity, renderer and parallax preview."""
