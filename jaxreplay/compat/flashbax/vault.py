"""What a program that imports a `Vault` from here is told."""

from typing import NoReturn


def Vault(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "The drop-in has no Vault. Read one with jaxreplay.datasets.from_vault(folder), and keep a "
        "snapshot with jaxreplay.save(folder, state.ring). To go on writing one, import Vault from "
        "flashbax.vault: its write takes the drop-in's states."
    )
