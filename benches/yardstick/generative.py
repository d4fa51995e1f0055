"""Image generators, with the published architectures and sizes.

The UNet and the decoder are those of Stable Diffusion 1.5, and the upscaler is Real-ESRGAN's.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

TIME_FEATURES, TEXT_FEATURES, TEXT_TOKENS = 1280, 768, 77


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def activated_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), conv(inputs, outputs))


def doubling(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Upsample(scale_factor=2), conv(channels, channels))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, is_timed: bool = False) -> None:
        super().__init__()
        self.first, self.second = activated_conv(inputs, outputs), activated_conv(outputs, outputs)
        self.time = nn.Linear(TIME_FEATURES, outputs) if is_timed else None
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, image: Tensor, time: Tensor | None = None) -> Tensor:
        hidden = self.first(image)
        if self.time is not None and time is not None:
            hidden = hidden + self.time(functional.silu(time))[:, :, None, None]
        return self.shortcut(image) + self.second(hidden)


class Attention(nn.Module):
    def __init__(self, features: int, attended: int, heads: int, bias: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(features, features, bias)
        self.key, self.value = (nn.Linear(attended, features, bias) for _ in range(2))
        self.output = nn.Linear(features, features)

    def forward(self, tokens: Tensor, attended: Tensor) -> Tensor:
        projected = (self.query(tokens), self.key(attended), self.value(attended))
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projected)
        mixed = functional.scaled_dot_product_attention(*heads)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(32, channels), nn.Conv2d(channels, channels, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(3))
        self.own = Attention(channels, channels, 8)
        self.cross = Attention(channels, TEXT_FEATURES, 8)
        self.widen = nn.Linear(channels, 8 * channels)
        self.narrow = nn.Linear(4 * channels, channels)
        self.leave = nn.Conv2d(channels, channels, 1)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        tokens = self.enter(image).permute(0, 2, 3, 1).flatten(1, 2)
        normed = self.norms[0](tokens)
        tokens = tokens + self.own(normed, normed)
        tokens = tokens + self.cross(self.norms[1](tokens), text)
        value, gate = self.widen(self.norms[2](tokens)).chunk(2, -1)
        tokens = tokens + self.narrow(value * functional.gelu(gate))
        return image + self.leave(tokens.unflatten(1, image.shape[2:]).permute(0, 3, 1, 2))


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool) -> None:
        super().__init__()
        self.residual = Residual(inputs, outputs, is_timed=True)
        self.transformer = Transformer(outputs) if attends else None

    def forward(self, image: Tensor, time: Tensor, text: Tensor) -> Tensor:
        image = self.residual(image, time)
        return image if self.transformer is None else self.transformer(image, text)


class UNet(nn.Module):
    WIDTHS = (320, 640, 1280, 1280)

    def __init__(self) -> None:
        super().__init__()
        width, lowest = self.WIDTHS[0], len(self.WIDTHS) - 1
        self.time = nn.Sequential(
            nn.Linear(width, TIME_FEATURES), nn.SiLU(), nn.Linear(TIME_FEATURES, TIME_FEATURES)
        )
        self.enter, self.leave = conv(4, width), activated_conv(width, 4)
        self.down, self.up, skipped = nn.ModuleList(), nn.ModuleList(), [width]
        for level, outputs in enumerate(self.WIDTHS):
            self.down.append(Stage(width, outputs, level < lowest))
            self.down.append(Stage(outputs, outputs, level < lowest))
            if level < lowest:
                self.down.append(conv(outputs, outputs, stride=2))
            width = outputs
            skipped += [width] * (len(self.down) + 1 - len(skipped))
        self.middle = nn.ModuleList(Stage(width, width, attends) for attends in (True, False))
        for level, outputs in reversed(list(enumerate(self.WIDTHS))):
            for _ in range(3):
                self.up.append(Stage(width + skipped.pop(), outputs, level < lowest))
                width = outputs
            if level > 0:
                self.up.append(doubling(width))

    def forward(self, latent: Tensor, step: Tensor, text: Tensor) -> Tensor:
        half = self.WIDTHS[0] // 2
        rates = torch.exp(torch.arange(half, device=step.device) * (-math.log(1e4) / half))
        angles = step[:, None] * rates
        time = self.time(torch.cat([angles.cos(), angles.sin()], -1).to(latent.dtype))
        skipped = [image := self.enter(latent)]
        for layer in self.down:
            image = layer(image, time, text) if isinstance(layer, Stage) else layer(image)
            skipped.append(image)
        for layer in self.middle:
            image = layer(image, time, text)
        for layer in self.up:
            if isinstance(layer, Stage):
                image = layer(torch.cat([image, skipped.pop()], 1), time, text)
            else:
                image = layer(image)
        return self.leave(image)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = 512
        self.enter = nn.Sequential(nn.Conv2d(4, 4, 1), conv(4, width), Residual(width, width))
        self.norm, self.attention = nn.GroupNorm(32, width), Attention(width, width, 1, bias=True)
        self.up = nn.Sequential(Residual(width, width))
        for outputs, doubles in ((512, True), (512, True), (256, True), (128, False)):
            self.up.extend(Residual(inputs, outputs) for inputs in (width, outputs, outputs))
            if doubles:
                self.up.append(doubling(outputs))
            width = outputs
        self.up.append(activated_conv(width, 3))

    def forward(self, latent: Tensor) -> Tensor:
        image = self.enter(latent)
        tokens = self.norm(image.flatten(2)).transpose(1, 2)
        return self.up(image + self.attention(tokens, tokens).transpose(1, 2).reshape(image.shape))


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(conv(64 + 32 * earlier, 32) for earlier in range(4))
        self.last = conv(64 + 32 * 4, 64)

    def forward(self, image: Tensor) -> Tensor:
        parts = [image]
        for layer in self.growing:
            parts.append(functional.leaky_relu(layer(torch.cat(parts, 1)), 0.2))
        return self.last(torch.cat(parts, 1)) * 0.2 + image


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter, self.join = conv(3, 64), conv(64, 64)
        self.blocks = nn.ModuleList(nn.Sequential(Dense(), Dense(), Dense()) for _ in range(23))
        self.leave = nn.Sequential()
        for layer in (doubling(64), doubling(64), conv(64, 64)):
            self.leave.extend([layer, nn.LeakyReLU(0.2)])
        self.leave.append(conv(64, 3))

    def forward(self, image: Tensor) -> Tensor:
        hidden = features = self.enter(image)
        for block in self.blocks:
            hidden = block(hidden) * 0.2 + hidden
        return self.leave(features + self.join(hidden))


MODELS: dict[str, type[nn.Module]] = {"unet": UNet, "vae": Decoder, "upscaler": Upscaler}


def inputs(name: str, batch: int, side: int) -> dict[str, Tensor]:
    if name == "upscaler":
        return {"image": torch.rand(batch, 3, side, side)}
    named = {"latent": torch.randn(batch, 4, side, side)}
    if name == "unet":
        named["step"] = torch.randint(1000, (batch,))
        named["text"] = torch.randn(batch, TEXT_TOKENS, TEXT_FEATURES)
    return named
