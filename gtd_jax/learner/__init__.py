"""What a learner is made of. The rules themselves are in `algorithms`."""
