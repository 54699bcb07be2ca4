"""The `augment.*` config keys: parameters of the data augmentation that `training.augmentation` applies."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Augmentation:
    """The defaults disable every transform. Intensities run from 0 to 1, and lengths are in pixels."""

    rotation: float = 0.0  # maximum absolute angle, in degrees
    any_angle: float = 0.0  # probability of an unrestricted rotation, as for a prone patient
    shear: float = 0.0  # maximum absolute shear factor
    zoom: tuple[float, float] = (1.0, 1.0)  # range of the scale factor
    stretch: float = 0.0  # maximum absolute log scale factor of each axis, on top of `zoom`
    bend: float = 0.0  # standard deviation of the elastic deformation
    flip: bool = False  # random horizontal flips
    blur: float = 0.0  # maximum sigma of a Gaussian blur
    scanner: float = 0.0  # probability of simulating another scanner's window, reconstruction kernel and noise
    air: tuple[float, float] = (0.04, 0.24)  # that scanner's intensity of air; 0.17 in the standard window
    tissue: tuple[float, float] = (0.72, 1.02)  # its intensity of soft tissue; 0.85 in the standard window
    gamma: float = 0.2  # maximum absolute logarithm of its gamma exponent
    crop: int | None = None  # size of the square training patch; None for the whole slice
    lesion_focus: float = 0.0  # probability that the patch is placed on a lesion
    paint: float = 0.0  # probability of synthesizing severe lesions in a slice that has a lung mask
    haze: float = 0.0  # probability of adding faint haze, which is not a lesion, to the other such slices
    fat: float = 0.0  # probability of synthesizing fat instead, in a slice with little lung
