"""Random numbers for custom kernels."""

from smalt._array import array
from smalt._config import whole_number
from smalt._core import Device

# The count is on the device, and a kernel advances it, so that a graph's replays advance it too.
COUNT_LAUNCH = """
struct CountLaunch {
  smalt::View<smalt::u64> seed_and_launch;
  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(1)) seed_and_launch[1 + i] += 1;
  }
};
"""


class RandomSource:
    """What a kernel's `smalt::RandomSource` member takes. Each launch draws new numbers from it.

    The same `seed` gives the same numbers on every device. To resume a run, pass the `launches`
    that it had reached.
    """

    def __init__(self, seed: int = 0, device: str | Device = "auto", *, launches: int = 0) -> None:
        seed = whole_number(seed, "seed", 0, 2**64 - 1)
        launches = whole_number(launches, "launches", 0, 2**48 - 1)
        self._state = array([seed, launches], "uint64", device)

    @property
    def launches(self) -> int:
        """How many kernels have been given it."""
        return int(self._state[1])
