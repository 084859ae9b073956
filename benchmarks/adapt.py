"""PAD (Hansen et al.): evaluate an MSSA run's agent while it keeps learning from its self-supervised losses.

    python benchmarks/adapt.py DIR [--eval-episodes N] [--video-dir CLIPS]

Each episode starts from a fresh copy of the agent, and no reward is used. Scores go to `adapted.json`.
"""

import copy
import sys

import torch
from torch import Tensor

import mssa_sac as mssa

CROPS = 32  # of the newest transition, as in PAD


class AdaptivePolicy:
    """Before each action, one Adam step on the tasks that the agent was trained with."""

    def __init__(self, agent: mssa.Agent, args: mssa.Args) -> None:
        self.agent, self.args = copy.deepcopy(agent), args
        weights = [p for p in self.agent.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(weights, args.learning_rate, fused=True)
        self.seen: list[Tensor] = []  # this episode's stacks

    def __call__(self, obs: Tensor) -> Tensor:
        self.seen.append(obs.to(self.agent.log_alpha.device))
        if len(self.seen) > 1:
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        self.action = self.agent.act(obs)
        return self.action

    def crops(self, obs: Tensor) -> Tensor:
        return mssa.random_crop(obs.expand(CROPS, -1, -1, -1), self.args.crop_size)

    def task_latent(self, obs: Tensor) -> Tensor:
        return self.agent.task_branch(self.agent.encoder.shared(obs))

    def loss(self) -> Tensor:
        agent, tasks, losses = self.agent, self.args.lambdas, []
        before, after = self.crops(self.seen[-2]), self.crops(self.seen[-1])
        if "inverse" in tasks:
            predicted = agent.inverse_head(self.task_latent(before), self.task_latent(after))
            losses.append(mssa.inverse_dynamics_loss(predicted, self.action))
        if "rotation" in tasks:
            rotated, turns = mssa.rotate(after)
            losses.append(mssa.rotation_loss(agent.rotation_head(self.task_latent(rotated)), turns))
        if "curl" in tasks:  # it needs negatives: the stacks before the newest
            query, key = (mssa.random_crop(torch.cat(self.seen[-CROPS:]), self.args.crop_size) for _ in range(2))
            losses.append(mssa.curl_loss(agent.encoder(query), agent.target_encoder(key), agent.curl_weight))
        return torch.stack(losses).sum()


def main(argv: list[str]) -> None:
    mssa.check(argv and not argv[0].startswith("-"), __doc__.split("\n\n")[1].strip())
    clips = mssa.load_checkpoint(folder := mssa.run_folder(argv[0]))["args"]["video_dir"]
    args, _ = mssa.parse_args([f"--eval={folder}", *(["--video-dir", clips] if clips else []), *argv[1:]])
    mssa.check(args.lambdas, f"{folder} was trained with no self-supervised task, so it has none to adapt with")
    mssa.check(not args.has_student, f"{folder} acts through the student of --robust, which has no task to adapt with")
    with mssa.claim(folder):
        agent = mssa.load_agent(saved := mssa.load_checkpoint(folder)).to(mssa.find_device(args.device))
        mssa.write_results(folder / "results.json", saved, {})  # it names the weights that the folder holds now
        for mode in mssa.find_modes(args):
            torch.manual_seed(args.seed)  # which fixes the crops
            film = folder / "adapted" / "videos" / f"{mode}.mp4" if args.capture_video else None
            score = mssa.score(args, mode, lambda: AdaptivePolicy(agent, args), film)
            mssa.write_results(folder / "adapted.json", saved, {mode: score})


if __name__ == "__main__":
    main(sys.argv[1:])
