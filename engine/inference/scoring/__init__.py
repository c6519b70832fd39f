"""From frames to scores: decoding, stored features, lanes, and a whole video's context."""
