"""A stand-in that keeps the contract of DeepMind Lab's Python module, which can only be built from source."""

import numpy as np


class Lab:
    def __init__(self, level, observations, config):
        assert observations == ["RGB_INTERLEAVED"]
        assert config == {"width": "84", "height": "84", "fps": "60"}
        self.frames_left, self.actions = 0, set()

    def reset(self, seed):
        assert type(seed) is int and 0 <= seed < 2**31
        self.frames_left = 40

    def step(self, action, num_steps):
        assert self.is_running() and action.dtype == np.intc and action.shape == (7,)
        self.actions.add(tuple(action.tolist()))
        self.frames_left -= num_steps
        return 10.0 * (self.frames_left == 0)

    def is_running(self):
        return self.frames_left > 0

    def observations(self):
        if not self.is_running():
            raise RuntimeError("Environment in wrong status for call to observations()")
        return {"RGB_INTERLEAVED": np.full((84, 84, 3), self.frames_left, np.uint8)}

    def close(self):
        self.frames_left = 0
