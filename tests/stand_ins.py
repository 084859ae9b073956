"""Small environments with known behaviour. Workers import them by name, as `stand_ins:Counter-v0`."""

import os
import signal

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Every pixel shows the step's number. The third step earns 5; the episode ends at the fifth."""

    action_space = gym.spaces.Discrete(2, start=7)

    def __init__(self, ending="terminated", shape=(84, 84, 3), dtype=np.uint8):
        self.ending, self.scale = ending, 1 if dtype == np.uint8 else 1 / 255
        self.observation_space = gym.spaces.Box(0, 255 * self.scale, shape, dtype)

    def picture(self):
        return np.full(self.observation_space.shape, self.t * self.scale, self.observation_space.dtype)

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
        reward = np.nan if ending == "nan" else 5.0 * (self.t == 3)
        return self.picture(), reward, ending in ("terminated", "nan"), ending == "truncated", {}


class Choice(Counter):
    """The second action always earns 1."""

    def step(self, action):
        picture, _, *rest = super().step(action)
        return picture, float(action == 8), *rest


gym.register("Choice-v0", Choice)
gym.register("Counter-v0", Counter)
gym.register("GrayCounter-v0", Counter, kwargs={"shape": (30, 40)})
gym.register("PlanarCounter-v0", Counter, kwargs={"shape": (3, 64, 64), "dtype": np.float32})
for ending in ("truncated", "error", "killed", "nan"):
    gym.register(f"Counter_{ending}-v0", Counter, kwargs={"ending": ending})
