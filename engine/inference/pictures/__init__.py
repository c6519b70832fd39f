"""What a model says, drawn: a video's timeline and a frame's heat maps."""
