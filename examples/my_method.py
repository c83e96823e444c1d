"""A method of your own: each attack goes on from the sample's last one, and features are tied together.

fastcore-at train --method examples.my_method:Remembered --data digits --model resnet8 --set tie_weight=2
"""

from torch.nn import functional as F

from fastcore_at.methods import Batch, Method, Network, Outcome, State, Task, read_images, write_images


class Remembered(Method):
    recipe = {"schedule": "cyclic", "epochs": 20}

    step_scale = 0.5
    tie_weight: float = 1.0

    def create_state(self, task: Task) -> State:
        return {"delta": task.image_for_each_sample()}

    def loss(self, network: Network, batch: Batch) -> Outcome:
        start = (batch.x + read_images(batch.state["delta"], batch.samples)).clamp(0, 1)
        gradient, _ = network.gradient(lambda output: batch.cross_entropy(output.logits), start)
        point = self.step(start, gradient, batch.x)
        write_images(batch.state["delta"], batch.samples, point - batch.x)

        clean, adversarial = network.each(batch.x, point)
        outcome = Outcome(self.cross_entropy(adversarial.logits, batch), adversarial.logits, clean.logits)
        return outcome.plus("tie", F.mse_loss(adversarial.features, clean.features), self.tie_weight)
