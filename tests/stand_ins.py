"""Small environments with known behaviour. Workers import them by name, as `stand_ins:Counter-v0`."""

import os
import signal

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Every pixel shows the step's number. The third step earns 5; the episode ends at the fifth."""

    observation_space = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gym.spaces.Discrete(2, start=7)

    def __init__(self, ending="terminated"):
        self.ending = ending

    def picture(self):
        return np.full((84, 84, 3), self.t, np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.picture(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        ending = self.ending if self.t == 5 else None
        if ending == "error":
            raise RuntimeError("the counter broke")
        if ending == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        reward = np.nan if ending == "nan" else np.float32(5 * (self.t == 3))
        return self.picture(), reward, ending in ("terminated", "nan"), ending == "truncated", {}


class Choice(Counter):
    """The second action always earns 1."""

    def step(self, action):
        picture, _, *rest = super().step(action)
        return picture, float(action == 8), *rest


class Still(gym.Env):
    """Shows one image for ever, under the bounds that it is given."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, image, low, high):
        self.image, self.observation_space = image, gym.spaces.Box(low, high, image.shape, image.dtype)

    def reset(self, seed=None, options=None):
        return self.image.copy(), {}

    def step(self, action):
        return self.image.copy(), 0.0, False, False, {}


gym.register("Choice-v0", Choice)
gym.register("Counter-v0", Counter)
for ending in ("truncated", "error", "killed", "nan", "never"):
    gym.register(f"Counter_{ending}-v0", Counter, kwargs={"ending": ending})
