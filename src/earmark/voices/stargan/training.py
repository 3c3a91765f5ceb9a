"""The StarGANv2-VC training step and its state (Li, Zare and Mesgarani, 2021)."""

import copy
from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.audio.frames import interpolate_at
from earmark.devices import supports_graphs, use_mixed_precision
from earmark.models.whisper import WhisperEncoder
from earmark.seeds import derive_seed
from earmark.training.graphs import capture_step
from earmark.training.loop import fork_seeded_rng
from earmark.voices.stargan import losses
from earmark.voices.stargan.crops import CROP_FRAMES, BatchRandomness, CropSampler
from earmark.voices.stargan.features import SpeechFeatures
from earmark.voices.stargan.networks import (
    PAPER_WIDTH,
    ConversionModel,
    Discriminator,
    MappingNetwork,
)

LOSS_NAMES = (*losses.LOSS_WEIGHTS, "discriminator", "source_classifier")

_BATCH_SIZE = 16  # Ten seconds of speech, where the paper has twelve.
_PAPER_LEARNING_RATE = 1e-4  # At `PAPER_WIDTH`; scaled up for narrower networks.
_MAX_LEARNING_RATE = 4e-4
_MAPPING_LR_SCALE, _DISCRIMINATOR_LR_SCALE = 0.02, 2.0
_EMA_DECAY = 0.999
_CONTENT_STRIDE = 4  # Whisper is the most expensive network, so it runs on a subset of crops.
_PENALTY_INTERVAL = 8
_R1_WEIGHT = 0.02
_CONSISTENCY_WEIGHT = 10.0
_MAX_TIME_STRETCH = 0.1


class StarGANTrainer(nn.Module):
    """The networks, their optimizers, and the exponential moving average (EMA) for inference.

    A step depends only on the state, `seed` and its index, so resumed training is exact.
    Submodule names are keys in stored checkpoints.
    """

    def __init__(
        self, crops: CropSampler, whisper: WhisperEncoder, *, width: int, seed: int
    ) -> None:
        super().__init__()
        self.crops, self.seed = crops, seed
        self.device = device = crops.features.device
        with fork_seeded_rng(seed):
            self.speaker = ConversionModel(width, crops.voice_count)
            self.mapping = MappingNetwork(width, crops.voice_count)
            self.discriminator = Discriminator(width, crops.voice_count)
            self.classifier = Discriminator(width, crops.voice_count + 1)
        self.average = copy.deepcopy(self.speaker).requires_grad_(False)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        content = losses.ContentEncoder(whisper).to(device)
        with use_mixed_precision(device):  # Frozen weights are cast once, not in every step.
            content.whisper.to((content.to_mel.T @ content.to_mel).dtype)
        self._encode_content = content.forward  # As a method, it stays out of the stored state.

        learning_rate = min(_MAX_LEARNING_RATE, _PAPER_LEARNING_RATE * PAPER_WIDTH / width)
        self._generator_optimizer = _build_adamw(
            [(self.speaker, learning_rate), (self.mapping, learning_rate * _MAPPING_LR_SCALE)],
            device,
        )
        discriminators = (self.discriminator, self.classifier)
        self._discriminator_optimizer = _build_adamw(
            [(network, learning_rate * _DISCRIMINATOR_LR_SCALE) for network in discriminators],
            device,
        )
        self._randomness = BatchRandomness(
            *(part.to(device) for part in crops.sample_batch(_BATCH_SIZE, 0))
        )
        self._losses = torch.zeros(len(LOSS_NAMES), device=device)
        steps = (
            lambda: self._update_networks(with_penalty=False),
            lambda: self._update_networks(with_penalty=True),
        )
        state = {
            "weights": [parameter for _, parameter, _ in self._iterate_optimized_parameters()]
        } | {
            f"optimizer {moment}": [
                opt.state[weight][moment] for _, weight, opt in self._iterate_optimized_parameters()
            ]
            for moment in ("step", "exp_avg", "exp_avg_sq")
        }
        self._steps = [capture_step(step, state, device) for step in steps]

    def run_step(self, step_index: int) -> Tensor:
        """Run the step `step_index`, counted from 0, and return its losses as in `LOSS_NAMES`."""
        randomness = self.crops.sample_batch(_BATCH_SIZE, derive_seed(self.seed, step_index))
        for buffer, values in zip(self._randomness, randomness, strict=True):
            buffer.copy_(values)
        with torch.enable_grad():
            self._steps[step_index % _PENALTY_INTERVAL == 0]()
        with torch.no_grad():
            ema_weight = max(1 - _EMA_DECAY, 9 / (10 + step_index))
            torch._foreach_lerp_(
                [*self.average.parameters()], [*self.speaker.parameters()], ema_weight
            )
        return self._losses.clone()

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that `load_state` needs, including the optimizers' moments."""
        moments = {
            f"{name}.{moment}": optimizer.state[parameter][moment]
            for name, parameter, optimizer in self._iterate_optimized_parameters()
            for moment in ("step", "exp_avg_sq")
        }
        return self.state_dict() | moments

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Load the output of `get_state`. Call it before the first step."""
        self.load_state_dict({name: tensors[name] for name in self.state_dict()})
        for name, parameter, optimizer in self._iterate_optimized_parameters():
            for moment in ("step", "exp_avg_sq"):
                optimizer.state[parameter][moment].copy_(tensors[f"{name}.{moment}"])

    def _iterate_optimized_parameters(self) -> Iterable[tuple[str, Tensor, torch.optim.Optimizer]]:
        for name, parameter in self.named_parameters():
            for optimizer in (self._generator_optimizer, self._discriminator_optimizer):
                if parameter in optimizer.state:
                    yield name, parameter, optimizer

    def _update_networks(self, *, with_penalty: bool) -> None:
        source, reference, second_reference = self.crops.extract_batch(self._randomness)
        with use_mixed_precision(self.device):
            converted, terms = self._compute_generator_losses(source, reference, second_reference)
            fake = SpeechFeatures(*(part.detach() for part in converted))
            discriminator_losses = self._compute_discriminator_losses(fake, second_reference)
        total = sum(losses.LOSS_WEIGHTS[name] * term for name, term in terms.items())
        _step_optimizer(self._generator_optimizer, torch.as_tensor(total))
        penalty = _PENALTY_INTERVAL * self._compute_penalty(second_reference) if with_penalty else 0
        _step_optimizer(self._discriminator_optimizer, discriminator_losses.sum() + penalty)
        self._losses.copy_(
            torch.cat([torch.stack([*terms.values()]), discriminator_losses]).detach()
        )

    def _compute_generator_losses(
        self, source: SpeechFeatures, reference: SpeechFeatures, second_reference: SpeechFeatures
    ) -> tuple[SpeechFeatures, dict[str, Tensor]]:
        generator, encoder = self.speaker.generator, self.speaker.style_encoder
        speakers, targets = self._randomness.voices
        styles = self._compute_styles(reference, self._randomness.noise[0])
        hidden = generator.encode(source)
        converted = generator.decode(source, hidden, styles)
        with torch.no_grad():
            second_converted = generator.decode(
                source, hidden, self._compute_styles(second_reference, self._randomness.noise[1])
            )
        reconstructed = generator(converted, encoder(source, speakers))

        subset = slice(None, None, _CONTENT_STRIDE)
        source_content, converted_content = (
            self._encode_content(SpeechFeatures(*(p[subset] for p in speech)))
            for speech in (source, converted)
        )
        features, is_cross_speaker = converted.to_tensor(), speakers != targets
        classifier_losses = losses.compute_classifier_loss(
            converted, self.classifier(features), targets
        )
        logits = self.discriminator(features)
        return converted, {
            "adversarial": losses.compute_adversarial_loss(converted, logits, targets, real=True),
            "style": F.l1_loss(encoder(converted, targets), styles),
            "diversity": losses.compute_feature_distance(converted, second_converted),
            "cycle": losses.compute_feature_distance(source, reconstructed),
            "energy": losses.compute_energy_loss(source, converted),
            "content": F.smooth_l1_loss(converted_content, source_content),
            "f0": losses.compute_f0_loss(source, converted),
            "f0_style": losses.compute_f0_style_loss(converted, reference),
            "classifier": (classifier_losses * is_cross_speaker).sum()
            / is_cross_speaker.sum().clamp_min(1),
        }

    def _compute_styles(self, reference: SpeechFeatures, noise: Tensor) -> Tensor:
        """Return styles: the first half encoded from `reference`, the rest mapped from `noise`."""
        targets, half = self._randomness.voices[1], _BATCH_SIZE // 2
        encoded_styles = self.speaker.style_encoder(
            SpeechFeatures(*(p[:half] for p in reference)), targets[:half]
        )
        return torch.cat([encoded_styles, self.mapping(noise[half:], targets[half:])])

    def _compute_discriminator_losses(self, fake: SpeechFeatures, real: SpeechFeatures) -> Tensor:
        speakers, targets = self._randomness.voices
        combined = SpeechFeatures(*(torch.cat(parts) for parts in zip(fake, real, strict=True)))
        features = combined.to_tensor()
        fake_logits, real_logits = self.discriminator(features).chunk(2)
        adversarial_loss = losses.compute_adversarial_loss(fake, fake_logits, targets, real=False)
        adversarial_loss = adversarial_loss + losses.compute_adversarial_loss(
            real, real_logits, targets, real=True
        )
        classifier_losses = losses.compute_classifier_loss(
            combined, self.classifier(features), torch.cat([speakers, targets])
        )
        return torch.stack([adversarial_loss, classifier_losses.mean()])

    def _compute_penalty(self, real: SpeechFeatures) -> Tensor:
        """Return the R1 gradient penalty plus consistency regularization under time stretching."""
        targets = self._randomness.voices[1][:, None, None]
        features = real.to_tensor().requires_grad_()
        tempo = 1 + _MAX_TIME_STRETCH * (2 * self._randomness.uniform[4] - 1)
        stretched = interpolate_at(
            real.to_tensor().mT, torch.arange(CROP_FRAMES, device=self.device) * tempo
        ).mT
        with use_mixed_precision(self.device):
            logits, stretched_logits = (
                self.discriminator(speech).take_along_dim(targets, -1)
                for speech in (features, stretched)
            )
        (gradients,) = torch.autograd.grad(logits.sum(), features, create_graph=True)
        r1 = real.average_by_loudness(gradients.square().sum(-1, keepdim=True)).mean() / 2
        consistency = F.smooth_l1_loss(
            real.average_by_loudness(logits),
            SpeechFeatures.from_tensor(stretched).average_by_loudness(stretched_logits),
        )
        return _R1_WEIGHT * r1 + _CONSISTENCY_WEIGHT * consistency


def _build_adamw(
    learning_rates: list[tuple[nn.Module, float]], device: torch.device
) -> torch.optim.Optimizer:
    """Return the paper's AdamW with its state allocated. beta1 is 0, so `exp_avg` is not stored."""
    groups = [
        {"params": [*network.parameters()], "lr": learning_rate}
        for network, learning_rate in learning_rates
    ]
    optimizer = torch.optim.AdamW(
        groups, 0, (0.0, 0.99), 1e-9, 1e-4, fused=True, capturable=supports_graphs(device)
    )
    for parameter in _list_parameters(optimizer):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}
    return optimizer


def _list_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=_list_parameters(optimizer))
    optimizer.step()
