"""Prediction: from images and videos to detections."""
